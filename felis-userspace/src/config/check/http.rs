//! The `http` table.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderName, HeaderValue, Method, Uri, header, uri::Authority};
use percent_encoding::{CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{
    scope::Scope,
    tls::{Tls, TlsKeys},
};
use crate::config::{
    Endpoint, Host, Pattern, Secret,
    declare::{keywords, table},
    document::Node,
    reader::{Key, Reader, Value},
    value::{At, Number, Port, Scalar},
};

keywords!(Scheme {
    Http = "http",
    Https = "https",
});

keywords!(Verb {
    Get = "GET",
    Head = "HEAD",
});

table!(HttpTable {
    /// A path, or a full URL that also gives the scheme, the port, `Host` and the TLS name. Default
    /// /.
    url: Url,
    /// Default: the URL's scheme, or http.
    proto: Scheme,
    /// Where to connect. Default: the VIP.
    host: Host,
    /// Default: the URL's port, or the scheme's.
    port: Port,
    /// Default GET.
    method: Verb,
    /// Request headers.
    headers: BTreeMap<String, At<Secret>>,
    /// The statuses that pass. Default 200.
    response_codes: Vec<Number<u16, 100, 599>>,
    /// Text that the body must contain.
    response_text: String,
    /// A regular expression that the body must match.
    response_regex: Pattern,
    /// A jq filter over the JSON body that must give true.
    response_jq: String,
    /// Keep the connection from one probe to the next.
    keep_alive: bool,
    /// A forward proxy, such as `http://user:password@192.0.2.8:3128`. It needs a full `url`.
    proxy: Proxy,
    /// A PEM file of the CAs to trust. Default: the system's.
    tls_ca_cert: PathBuf,
    /// Accept any certificate.
    tls_insecure: bool,
    /// The name to ask for and to verify. Default: the URL's, or the host.
    tls_server_name: Host,
});

/// In order of name. The values are marked sensitive.
pub type Headers = Vec<(HeaderName, HeaderValue)>;

#[derive(Clone, Debug, PartialEq)]
pub struct Http {
    pub server: Endpoint,
    pub tls: Option<Tls>,
    pub proxy: Option<Proxy>,
    pub method: Method,
    /// The request line's target: a path, or a whole URL for a proxy to fetch.
    pub target: Uri,
    pub headers: Headers,
    pub codes: Vec<u16>,
    pub text: Option<String>,
    pub regex: Option<Pattern>,
    pub jq: Option<String>,
    pub keep_alive: bool,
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
            port: origin.port.unwrap_or(80),
        };
        Ok(Self {
            server,
            authorization: origin.authorization,
        })
    }
}

#[derive(Default)]
pub(in crate::config) struct Url {
    origin: Option<Origin>,
    path: Uri,
}

struct Origin {
    scheme: Scheme,
    host: Host,
    port: Option<u16>,
    authorization: Option<HeaderValue>,
}

impl Url {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.split('#').next().unwrap_or_default();
        let (origin, path) = match text.split_once("://").filter(|_| !text.starts_with('/')) {
            Some((scheme, rest)) => {
                let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
                (
                    Some(Origin::parse(scheme, authority).ok_or("not a valid http or https URL")?),
                    path,
                )
            }
            None if text.starts_with('/') => (None, text),
            None => {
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
        let url = Self::parse(reader.text(node)?.trim());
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

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.trim().as_bytes()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

pub(super) fn headers(key: Key<BTreeMap<String, At<Secret>>>, reader: &mut Reader) -> Headers {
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
fn add_missing(
    headers: &mut Headers,
    usual: impl IntoIterator<Item = (HeaderName, Option<HeaderValue>)>,
) {
    for (name, value) in usual {
        if let Some(value) = value
            && !has_header(headers, &name)
        {
            headers.push((name, value));
        }
    }
    sort_by_name(headers);
    headers.shrink_to_fit();
}

fn passing_codes(listed: Option<&[Number<u16, 100, 599>]>) -> Vec<u16> {
    let codes: BTreeSet<u16> = listed.into_iter().flatten().map(|code| code.0).collect();
    if codes.is_empty() {
        return vec![200];
    }
    codes.into_iter().collect()
}

/// `host:port` as in a URL, where the scheme's own port goes unsaid.
fn authority(host: &Host, port: u16, usual_port: u16) -> String {
    let whole = Endpoint {
        host: host.clone(),
        port,
    }
    .to_string();
    whole
        .strip_suffix(&format!(":{usual_port}"))
        .unwrap_or(&whole)
        .to_owned()
}

impl HttpTable {
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Http> {
        scope.note_key("response_jq", self.response_jq.span);
        scope.note_key("tls_ca_cert", self.tls_ca_cert.span);
        let mut headers = headers(self.headers, reader);
        let head = self.method.value == Some(Verb::Head);
        if head && (self.response_text.given || self.response_regex.given || self.response_jq.given)
        {
            reader.error(
                self.method.span,
                "a HEAD request gets no body to match; use GET",
            );
        }
        let Url { origin, path } = if self.url.given {
            self.url.value?
        } else {
            Url::default()
        };
        let scheme = self
            .proto
            .value
            .or(origin.as_ref().map(|origin| origin.scheme))
            .unwrap_or(Scheme::Http);
        let usual_port = if scheme == Scheme::Https { 443 } else { 80 };
        let url_port = origin
            .as_ref()
            .and_then(|origin| origin.port)
            .unwrap_or(usual_port);
        let host = match (&self.proxy.value, &origin) {
            (Some(_), None) => return reader.refuse(self.url.span, "`proxy` needs a full `url`"),
            (Some(_), Some(origin)) => self.host.or(origin.host.clone()),
            (None, _) => scope.target(self.host, "host", Host::Address, reader)?,
        };
        let server = Endpoint {
            host,
            port: self.port.value.map_or(url_port, |port| port.0),
        };
        let (name, port) = origin
            .as_ref()
            .map_or((&server.host, server.port), |origin| {
                (&origin.host, url_port)
            });

        let keys = TlsKeys {
            ca_cert: self.tls_ca_cert,
            insecure: self.tls_insecure,
            server_name: self.tls_server_name,
        };
        let tls = keys.resolve((scheme == Scheme::Https).then(|| name.clone()), reader);
        let fetching = self.proxy.value.as_ref().filter(|_| tls.is_none());
        let target = match fetching {
            Some(_) => format!(
                "http://{}{path}",
                authority(&server.host, server.port, usual_port)
            )
            .parse(),
            None => Ok(path),
        };
        let fixed = |text| Some(HeaderValue::from_static(text));
        let usual = [
            (header::HOST, sensitive(&authority(name, port, usual_port))),
            (
                header::USER_AGENT,
                fixed(concat!("felis/", env!("CARGO_PKG_VERSION"))),
            ),
            (
                header::ACCEPT,
                fixed("application/json").filter(|_| self.response_jq.given),
            ),
            (
                header::CONNECTION,
                fixed("close").filter(|_| !self.keep_alive.is_on()),
            ),
            (
                header::AUTHORIZATION,
                origin.and_then(|origin| origin.authorization),
            ),
            (
                header::PROXY_AUTHORIZATION,
                fetching.and_then(|proxy| proxy.authorization.clone()),
            ),
        ];
        add_missing(&mut headers, usual);
        Some(Http {
            server,
            tls,
            proxy: self.proxy.value,
            method: if head { Method::HEAD } else { Method::GET },
            target: target
                .map_err(|error| reader.error(self.url.span, format!("not a valid URL: {error}")))
                .ok()?,
            headers,
            codes: passing_codes(self.response_codes.value.as_deref()),
            text: self.response_text.value,
            regex: self.response_regex.value,
            jq: self.response_jq.value,
            keep_alive: self.keep_alive.is_on(),
        })
    }
}
