//! Declaring a table or a set of keywords once, for both the reader and the schema.

/// Declares a table of the file: a struct of `Key`s, how to read it, and its schema, described by
/// the doc comments.
macro_rules! table {
    ($(#[$meta:meta])* $name:ident {
        $($(#[doc = $doc:literal])* $field:ident: $type:ty $(= $required:ident)?,)*
    }) => {
        #[allow(dead_code, reason = "some tables are never pointed at, \
                                     and some keys are only tolerated")]
        $(#[$meta])*
        pub(in crate::config) struct $name {
            pub span: $crate::config::document::Span,
            $(pub $field: $crate::config::reader::Key<$type>,)*
        }

        impl $name {
            pub const KEYS: &[&str] = &[$($crate::config::declare::key_name(stringify!($field))),*];
        }

        /// A check has a key for every type and uses one, so those tables are boxed.
        impl $crate::config::reader::Value for Box<$name> {
            fn read(
                node: &$crate::config::document::Node,
                reader: &mut $crate::config::reader::Reader,
            ) -> Option<Self> {
                $name::read(node, reader).map(Box::new)
            }

            fn schema() -> serde_json::Value {
                $name::schema()
            }
        }

        impl $crate::config::reader::Value for $name {
            #[allow(unused_mut, unused_imports, reason = "a table may have no keys")]
            fn read(
                node: &$crate::config::document::Node,
                reader: &mut $crate::config::reader::Reader,
            ) -> Option<Self> {
                use $crate::config::{declare::key_name, reader::Key};
                let entries = reader.entries(node)?;
                // A YAML table starts where its first key does.
                let is_bare = node.span.range().is_empty() && node.span.start > 0;
                let span = match entries.first() {
                    Some(first) if is_bare => first.key.span,
                    _ => node.span,
                };
                let mut table = Self { span, $($field: Key::absent(span),)* };
                for $crate::config::document::Entry { key, value } in entries {
                    match key.raw().unwrap_or_default() {
                        $(name if name == const { key_name(stringify!($field)) } => {
                            table.$field = Key::read(key, value, reader);
                        })*
                        name if $crate::config::declare::is_ignored(name) => reader.hide(value),
                        _ => reader.unknown_key(key, value, Self::KEYS),
                    }
                }

                $($(if !table.$field.given {
                    let name = key_name(stringify!($field));
                    let message = format!("`{name}` is {}", stringify!($required));
                    reader.error(table.$field.span, message);
                })?)*
                Some(table)
            }

            fn schema() -> serde_json::Value {
                $crate::config::schema::table(&[$($crate::config::schema::Property {
                    name: $crate::config::declare::key_name(stringify!($field)),
                    description: concat!($($doc),*),
                    required: stringify!($($required)?) == "required",
                    schema: <$type as $crate::config::reader::Value>::schema,
                }),*])
            }
        }
    };
}
pub(super) use table;

/// A field's name without the `r#` that a keyword needs.
pub(super) const fn key_name(field: &str) -> &str {
    if let [b'r', b'#', ..] = field.as_bytes() {
        field.split_at(2).1
    } else {
        field
    }
}

/// Whether a key is skipped. Such keys hold YAML anchors, or tell an editor where the schema is.
pub(super) fn is_ignored(key: &str) -> bool {
    key.starts_with("x-") || key.starts_with('.') || key == "$schema"
}

/// Declares an enum that a file spells as words, in any letter case.
macro_rules! keywords {
    ($(#[$meta:meta])* $name:ident { $($variant:ident = $word:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl $crate::config::value::Scalar for $name {
            fn parse(text: &str) -> Result<Self, String> {
                use $crate::config::value::same_word;
                let found = Self::ALL.iter().find(|known| same_word(known.as_str(), text));
                found.copied().ok_or_else(|| format!("expected one of {}", [$($word),*].join(", ")))
            }

            fn schema() -> serde_json::Value {
                $crate::config::schema::keywords(&[$($word),*])
            }
        }
    };
}
pub(super) use keywords;
