//! `%{NAME}` is an environment variable, and `%{file:PATH}` a file's content. With `%%`, either is
//! literal text. `%{secret:NAME/KEY}` is a placeholder only in a Service's annotation.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder<'a> {
    Variable(&'a str),
    /// `%{file:PATH}`. The path is empty if it is missing, or has no closing brace.
    File(&'a str),
    /// `%{secret:NAME/KEY}`. The reference is empty if it is missing, or has no closing brace.
    Secret(&'a str),
}

/// Gives the placeholder that a text starts with, and its length.
pub type Finder = fn(&str) -> Option<(Placeholder<'_>, usize)>;

pub(super) const FILE_OPENING: &str = "%{file:";
pub(super) const SECRET_OPENING: &str = "%{secret:";

/// The `Finder` for a file.
pub fn at_start(text: &str) -> Option<(Placeholder<'_>, usize)> {
    if let Some((path, length)) = argument(text, FILE_OPENING) {
        return Some((Placeholder::File(path), length));
    }
    let rest = text.strip_prefix("%{")?;
    let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '.' | '-'))?;
    let is_closed = end > 0 && rest[end..].starts_with('}');
    is_closed.then(|| (Placeholder::Variable(&rest[..end]), end + "%{}".len()))
}

/// The `Finder` for a Service's annotation.
pub fn any_at_start(text: &str) -> Option<(Placeholder<'_>, usize)> {
    match argument(text, SECRET_OPENING) {
        Some((reference, length)) => Some((Placeholder::Secret(reference), length)),
        None => at_start(text),
    }
}

/// What stands between `opening` and the closing brace, and the length of the whole.
fn argument<'a>(text: &'a str, opening: &str) -> Option<(&'a str, usize)> {
    let rest = text.strip_prefix(opening)?;
    let end = rest
        .find(['}', '{', '\n'])
        .filter(|end| rest[*end..].starts_with('}'));
    Some(match end {
        Some(end) => (&rest[..end], opening.len() + end + 1),
        None => ("", opening.len()),
    })
}

/// Replaces each placeholder with what `lookup` gives. What it gives is never expanded again.
pub fn expand(
    text: &str,
    find: Finder,
    mut lookup: impl FnMut(Placeholder) -> String,
) -> Cow<'_, str> {
    if !text.contains("%{") {
        return Cow::Borrowed(text);
    }
    let mut expanded = String::new();
    let mut rest = text;
    while let Some(at) = rest.find('%') {
        expanded.push_str(&rest[..at]);
        rest = &rest[at..];
        let used = if let Some((placeholder, length)) = find(rest) {
            expanded.push_str(&lookup(placeholder));
            length
        } else {
            expanded.push('%');
            let is_escape = find(&rest[1..]).is_some();
            if is_escape { 2 } else { 1 }
        };
        rest = &rest[used..];
    }
    Cow::Owned(expanded + rest)
}

#[test]
fn expands_once() {
    let lookup = |placeholder: Placeholder| match placeholder {
        Placeholder::Variable(name) => format!("<%{{{name}}}>"),
        Placeholder::File(path) | Placeholder::Secret(path) => format!("[{path}]"),
    };
    let expanded = |text| expand(text, at_start, lookup).into_owned();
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

    let secrets = "%{secret:a/b} %%{secret:a/b}";
    assert_eq!(expanded(secrets), secrets);
    assert_eq!(expand(secrets, any_at_start, lookup), "[a/b] %{secret:a/b}");
}
