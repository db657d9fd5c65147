//! `%{NAME}` is an environment variable, and `%%{NAME}` is those very characters with one `%`.

use std::borrow::Cow;

/// The name in the placeholder that `text` starts with.
pub fn name_at(text: &str) -> Option<&str> {
    let inside = text.strip_prefix("%{")?;
    let length =
        inside.find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '.' | '-'))?;
    (length > 0 && inside[length..].starts_with('}')).then(|| &inside[..length])
}

/// Replaces each placeholder with what `lookup` gives. What it gives is never expanded again.
pub fn expand(text: &str, mut lookup: impl FnMut(&str) -> String) -> Cow<'_, str> {
    if !text.contains("%{") {
        return Cow::Borrowed(text);
    }
    let mut expanded = String::new();
    let mut rest = text;
    while let Some(at) = rest.find('%') {
        expanded.push_str(&rest[..at]);
        rest = &rest[at..];
        let used = if let Some(name) = name_at(rest) {
            expanded.push_str(&lookup(name));
            name.len() + "%{}".len()
        } else {
            expanded.push('%');
            if name_at(&rest[1..]).is_some() { 2 } else { 1 }
        };
        rest = &rest[used..];
    }
    Cow::Owned(expanded + rest)
}

#[test]
fn placeholders_expand_once_and_escapes_stay_literal() {
    let expanded = |text| expand(text, |name| format!("<%{{{name}}}>")).into_owned();
    assert_eq!(expanded("a%{X}b%{Y_1}"), "a<%{X}>b<%{Y_1}>");
    assert_eq!(
        expanded("%%{X} 100% %{} %{a b} %{X"),
        "%{X} 100% %{} %{a b} %{X"
    );
    assert_eq!(expanded("fe80::1%eth0"), "fe80::1%eth0");
}
