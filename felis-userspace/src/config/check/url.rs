//! The URLs of an `http` check: what it asks for, and its proxy.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Uri, uri::Authority};
use percent_encoding::{CONTROLS, percent_decode_str, utf8_percent_encode};

use super::headers::sensitive;
use crate::config::{
    Endpoint, Host,
    declare::keywords,
    document::Node,
    reader::{Reader, Value},
    value::Scalar,
};

keywords!(Scheme {
    Http = "http",
    Https = "https",
});

impl Scheme {
    pub(super) const fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }

    /// `host:port` as in a URL, where the default port goes unsaid.
    pub(super) fn authority(self, server: &Endpoint) -> String {
        let whole = server.to_string();
        let suffix = format!(":{}", self.default_port());
        whole.strip_suffix(&suffix).unwrap_or(&whole).to_owned()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    pub server: Endpoint,
    pub authorization: Option<HeaderValue>,
}

impl Scalar for Proxy {
    const SECRET: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        let origin = Url::parse(text)
            .ok()
            .and_then(|url| url.origin)
            .filter(|origin| origin.scheme == Scheme::Http);
        let origin = origin.ok_or(
            "expected a proxy such as http://192.0.2.8:3128; other schemes are not supported",
        )?;
        let server = Endpoint {
            host: origin.host,
            port: origin.port.unwrap_or(origin.scheme.default_port()),
        };
        Ok(Self {
            server,
            authorization: origin.authorization,
        })
    }
}

#[derive(Clone, Default)]
pub(in crate::config) struct Url {
    pub origin: Option<Origin>,
    pub path: Uri,
}

#[derive(Clone)]
pub(in crate::config) struct Origin {
    pub scheme: Scheme,
    pub host: Host,
    pub port: Option<u16>,
    pub authorization: Option<HeaderValue>,
}

impl Url {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.split('#').next().unwrap_or_default();
        let (origin, path) = match text.split_once("://") {
            Some((scheme, rest)) if !text.starts_with('/') => {
                let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
                (
                    Some(Origin::parse(scheme, authority).ok_or("not a valid http or https URL")?),
                    path,
                )
            }
            None if text.starts_with('/') => (None, text),
            _ => {
                let expected = "expected a path such as /healthz, or a URL such as \
                                https://example.com/healthz";
                return Err(expected.into());
            }
        };

        let encoded = utf8_percent_encode(
            path.strip_prefix('/').unwrap_or(path),
            const { &CONTROLS.add(b' ') },
        );
        let path = format!("/{encoded}")
            .parse()
            .map_err(|error| format!("not a valid URL: {error}"))?;
        Ok(Self { origin, path })
    }
}

impl Value for Url {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        // Credentials travel before the host and in the query.
        if node.raw().is_some_and(|url| url.contains(['@', '?'])) {
            reader.hide(node);
        }
        let url = Self::parse(reader.free_text(node)?.trim());
        reader.accept(node.span, url)
    }

    fn schema() -> serde_json::Value {
        serde_json::json!({ "type": "string" })
    }
}

impl Origin {
    fn parse(scheme: &str, authority: &str) -> Option<Self> {
        let (user, server) = authority
            .rsplit_once('@')
            .map_or((None, authority), |(user, server)| (Some(user), server));
        let parsed: Authority = server.parse().ok()?;
        let has_port = parsed.host().len() < server.len();
        let authorization = user.and_then(|user| {
            let credentials = percent_decode_str(user).chain((!user.contains(':')).then_some(b':'));
            sensitive(&format!(
                "Basic {}",
                BASE64_STANDARD.encode(credentials.collect::<Vec<_>>())
            ))
        });
        Some(Self {
            scheme: Scheme::parse(scheme).ok()?,
            host: Host::parse(parsed.host()).ok()?,
            port: if has_port {
                Some(parsed.port_u16().filter(|port| *port != 0)?)
            } else {
                None
            },
            authorization,
        })
    }
}
