//! `%{NAME}` is an environment variable, and `%{file:PATH}` a file's content. With `%%`, either is
//! literal text.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder<'a> {
    Variable(&'a str),
    /// The path is empty if it is missing, or has no closing brace.
    File(&'a str),
}

pub(super) const FILE_OPENING: &str = "%{file:";

/// The placeholder that `text` starts with, and its length.
pub fn at_start(text: &str) -> Option<(Placeholder<'_>, usize)> {
    if let Some(rest) = text.strip_prefix(FILE_OPENING) {
        let end = rest
            .find(['}', '{', '\n'])
            .filter(|end| rest[*end..].starts_with('}'));
        return Some(match end {
            Some(end) => (
                Placeholder::File(&rest[..end]),
                FILE_OPENING.len() + end + 1,
            ),
            None => (Placeholder::File(""), FILE_OPENING.len()),
        });
    }
    let rest = text.strip_prefix("%{")?;
    let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '.' | '-'))?;
    let is_closed = end > 0 && rest[end..].starts_with('}');
    is_closed.then(|| (Placeholder::Variable(&rest[..end]), end + "%{}".len()))
}

/// Replaces each placeholder with what `lookup` gives. What it gives is never expanded again.
pub fn expand(text: &str, mut lookup: impl FnMut(Placeholder) -> String) -> Cow<'_, str> {
    if !text.contains("%{") {
        return Cow::Borrowed(text);
    }
    let mut expanded = String::new();
    let mut rest = text;
    while let Some(at) = rest.find('%') {
        expanded.push_str(&rest[..at]);
        rest = &rest[at..];
        let used = if let Some((placeholder, length)) = at_start(rest) {
            expanded.push_str(&lookup(placeholder));
            length
        } else {
            expanded.push('%');
            let is_escape = at_start(&rest[1..]).is_some();
            if is_escape { 2 } else { 1 }
        };
        rest = &rest[used..];
    }
    Cow::Owned(expanded + rest)
}

#[test]
fn placeholders_expand_once_and_escapes_stay_literal() {
    let lookup = |placeholder: Placeholder| match placeholder {
        Placeholder::Variable(name) => format!("<%{{{name}}}>"),
        Placeholder::File(path) => format!("[{path}]"),
    };
    let expanded = |text| expand(text, lookup).into_owned();
    assert_eq!(expanded("a%{X}b%{Y_1}"), "a<%{X}>b<%{Y_1}>");
    assert_eq!(
        expanded("%{file:/a b/ü~} %%{file:x} %{file:x"),
        "[/a b/ü~] %{file:x} []x"
    );
    assert_eq!(
        expanded("%%{X} 100% %{} %{a b} %{X"),
        "%{X} 100% %{} %{a b} %{X"
    );
    assert_eq!(expanded("fe80::1%eth0"), "fe80::1%eth0");
}
