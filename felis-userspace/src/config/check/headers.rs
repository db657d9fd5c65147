//! The headers of an `http` check, and the metadata of a `grpc` one.

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue};

use crate::config::{
    Secret,
    reader::{Key, Reader},
    value::At,
};

/// Headers in order of name. The values are marked sensitive.
pub type Headers = Vec<(HeaderName, HeaderValue)>;

pub(super) fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.trim().as_bytes()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub(in crate::config) fn resolve(
    key: Key<BTreeMap<String, At<Secret>>>,
    reader: &mut Reader,
) -> Headers {
    let mut headers = Headers::new();
    for (name, At { value, span }) in key.value.into_iter().flatten() {
        match (HeaderName::try_from(name), sensitive(value.expose())) {
            (Err(_), _) => reader.error(span, "not a valid header name"),
            (_, None) => reader.error(
                span,
                "a header's value cannot hold a line break or a control character",
            ),
            (Ok(name), _) if has_header(&headers, &name) => reader.error(span, "duplicate header"),
            (Ok(name), Some(value)) => headers.push((name, value)),
        }
    }
    sort_by_name(&mut headers);
    headers
}

fn has_header(headers: &Headers, wanted: &HeaderName) -> bool {
    headers.iter().any(|(name, _)| name == wanted)
}

fn sort_by_name(headers: &mut Headers) {
    headers.sort_by(|(a, _), (b, _)| a.as_str().cmp(b.as_str()));
}

/// Adds each header that has a value, unless the file has set it.
pub(super) fn add_missing(
    headers: &mut Headers,
    defaults: impl IntoIterator<Item = (HeaderName, Option<HeaderValue>)>,
) {
    for (name, value) in defaults {
        if let Some(value) = value
            && !has_header(headers, &name)
        {
            headers.push((name, value));
        }
    }
    sort_by_name(headers);
    headers.shrink_to_fit();
}
