//! The `http` table.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use bytes::Bytes;
use http::{HeaderValue, Method, Uri, header};

use super::{
    headers::{self, Headers, sensitive},
    payload::Payload,
    proxy_protocol::ProxyProtocol,
    scope::Scope,
    tls::{Tls, table_with_tls},
    url::{Origin, Proxy, Scheme, Url},
};
use crate::config::{
    Endpoint, Host, Pattern, Secret,
    reader::Reader,
    value::{At, Number, Port, Scalar},
};

table_with_tls!(HttpTable {
    /// A path, or a full URL that also gives the scheme, the port, `Host` and the TLS name. Default
    /// /.
    url: Url,
    /// Default: the URL's scheme, or http.
    proto: Scheme,
    /// Where to connect. Default: the VIP.
    host: Host,
    /// Default: the URL's port, or the scheme's.
    port: Port,
    /// Connect to this Unix socket instead.
    unix_socket: PathBuf,
    /// 1.1, 2 or 3. Default 1.1.
    version: HttpVersion,
    /// Default GET.
    method: Method,
    /// Request headers.
    headers: BTreeMap<String, At<Secret>>,
    /// What to send with the request: text, or a list of bytes.
    body: Payload,
    /// The statuses that pass, or classes such as 3xx. Default 200.
    response_codes: Vec<Status>,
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
    /// Open the connection with a PROXY protocol header of this version, 1 or 2.
    proxy_protocol: ProxyProtocol,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Http {
    pub server: Endpoint,
    /// Where the connection goes in place of `server`.
    pub unix_socket: Option<PathBuf>,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub tls: Option<Tls>,
    pub proxy: Option<Proxy>,
    pub version: HttpVersion,
    pub method: Method,
    /// A path, or a whole URL for a proxy to fetch.
    pub target: Uri,
    pub headers: Headers,
    pub body: Bytes,
    pub codes: Vec<u16>,
    /// The first digits of more statuses that pass.
    pub code_classes: Vec<u16>,
    pub text: Option<String>,
    pub regex: Option<Pattern>,
    pub jq: Option<String>,
    pub keep_alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpVersion {
    Http1,
    Http2,
    Http3,
}

impl Scalar for HttpVersion {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().trim_start_matches("http/") {
            "1.1" => Ok(Self::Http1),
            "2" | "2.0" => Ok(Self::Http2),
            "3" | "3.0" => Ok(Self::Http3),
            _ => Err("expected 1.1, 2 or 3".into()),
        }
    }

    fn schema() -> serde_json::Value {
        serde_json::json!({ "type": ["string", "number"] })
    }
}

impl Scalar for Method {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_uppercase().parse() {
            Ok(Self::CONNECT) => Err("to check a proxy, give `proxy` and an https `url`".into()),
            Ok(method) => Ok(method),
            Err(_) => Err("expected a method such as GET, HEAD or POST".into()),
        }
    }

    fn schema() -> serde_json::Value {
        let common = ["GET", "HEAD", "POST", "PUT", "OPTIONS"];
        serde_json::json!({ "anyOf": [{ "enum": common }, { "type": "string" }] })
    }
}

#[derive(Clone, Copy)]
pub(in crate::config) enum Status {
    Code(u16),
    Class(u16),
}

impl Scalar for Status {
    fn parse(text: &str) -> Result<Self, String> {
        let status = match text.to_ascii_lowercase().strip_suffix("xx") {
            Some(digit) => Number::<u16, 1, 5>::parse(digit).map(|class| Self::Class(class.0)),
            None => Number::<u16, 100, 599>::parse(text).map(|code| Self::Code(code.0)),
        };
        status.map_err(|_| "expected a status from 100 to 599, or a class such as 3xx".into())
    }

    fn schema() -> serde_json::Value {
        <Number<u16, 100, 599> as Scalar>::schema()
    }
}

/// The codes and the classes that pass, in order.
fn passing_statuses(listed: Vec<Status>) -> [Vec<u16>; 2] {
    let mut codes = BTreeSet::new();
    let mut classes = BTreeSet::new();
    if listed.is_empty() {
        codes.insert(200);
    }
    for status in listed {
        match status {
            Status::Code(code) => codes.insert(code),
            Status::Class(class) => classes.insert(class),
        };
    }
    [codes, classes].map(Vec::from_iter)
}

impl HttpTable {
    pub fn resolve(mut self, scope: &mut Scope, reader: &mut Reader) -> Option<Http> {
        scope.note_key("response_jq", self.response_jq.span);
        let tls_keys = self.take_tls_keys();
        let mut headers = headers::resolve(self.headers.take(), reader);
        let Url { origin, path } = if self.url.given {
            self.url.value.take()?
        } else {
            Url::default()
        };
        let url_scheme = origin.as_ref().map(|origin| origin.scheme);
        let scheme = self.proto.value.or(url_scheme).unwrap_or(Scheme::Http);
        self.check_that_keys_agree(scheme, reader);

        let named = origin.as_ref().map(|origin| Endpoint {
            host: origin.host.clone(),
            port: origin.port.unwrap_or(scheme.default_port()),
        });
        let server = self.server(named.as_ref(), scheme, scope, reader)?;
        let named = named.unwrap_or_else(|| server.clone());
        let tls_name = (scheme == Scheme::Https).then(|| named.host.clone());

        let mut target = path;
        if let Some(proxy) = &self.proxy.value
            && scheme == Scheme::Http
        {
            let whole = format!("http://{}{target}", scheme.authority(&server)).parse();
            let whole = whole.map_err(|error| format!("not a valid URL: {error}"));
            target = reader.accept(self.url.span, whole)?;
            let login = proxy.authorization.clone();
            headers::add_missing(&mut headers, [(header::PROXY_AUTHORIZATION, login)]);
        }
        self.add_default_headers(&mut headers, &scheme.authority(&named), origin);
        scope.secrets.extend(credentials(&headers));

        let [codes, code_classes] = passing_statuses(self.response_codes.or(Vec::new()));
        Some(Http {
            server,
            unix_socket: self.unix_socket.value,
            proxy_protocol: self.proxy_protocol.value,
            tls: tls_keys.resolve(tls_name, scope, reader),
            proxy: self.proxy.value,
            version: self.version.or(HttpVersion::Http1),
            method: self.method.or(Method::GET),
            target,
            headers,
            body: self.body.or(Payload::default()).0,
            codes,
            code_classes,
            text: self.response_text.value,
            regex: self.response_regex.value,
            jq: self.response_jq.value,
            keep_alive: self.keep_alive.is_on(),
        })
    }

    fn check_that_keys_agree(&self, scheme: Scheme, reader: &mut Reader) {
        let matches_body =
            self.response_text.given || self.response_regex.given || self.response_jq.given;
        if self.method.value == Some(Method::HEAD) && matches_body {
            reader.error(
                self.method.span,
                "a HEAD request gets no body to match; use GET",
            );
        }
        if self.unix_socket.given && (self.proxy.given || self.host.given || self.port.given) {
            reader.error(
                self.unix_socket.span,
                "`unix_socket` takes the place of `host`, `port` and `proxy`",
            );
        }
        if self.version.value == Some(HttpVersion::Http3) {
            if scheme == Scheme::Http {
                reader.error(
                    self.version.span,
                    "HTTP/3 needs https; set `proto`, or give an https `url`",
                );
            } else if self.proxy.given || self.unix_socket.given {
                reader.error(
                    self.version.span,
                    "HTTP/3 cannot go through a `proxy` or a `unix_socket`",
                );
            } else if self.proxy_protocol.given {
                reader.error(
                    self.proxy_protocol.span,
                    "`proxy_protocol` needs TCP, and HTTP/3 goes over UDP",
                );
            }
        }
        let is_http2 = self.version.value == Some(HttpVersion::Http2);
        if is_http2 && self.proxy.given && scheme == Scheme::Http {
            reader.error(
                self.version.span,
                "HTTP/2 goes through a proxy only with https",
            );
        }
    }

    /// The server to connect to. `named` is the one in the URL.
    fn server(
        &mut self,
        named: Option<&Endpoint>,
        scheme: Scheme,
        scope: &mut Scope,
        reader: &mut Reader,
    ) -> Option<Endpoint> {
        let host = self.host.take();
        let host = match (&self.proxy.value, named) {
            (Some(_), None) => return reader.refuse(self.url.span, "`proxy` needs a full `url`"),
            (Some(_), Some(named)) => host.or(named.host.clone()),
            (None, _) if self.unix_socket.given => Host::Name("localhost".into()),
            (None, _) => scope.target(host, "host", Host::Address, reader)?,
        };
        let default_port = named.map_or(scheme.default_port(), |named| named.port);
        let port = self.port.value.map_or(default_port, |port| port.0);
        Some(Endpoint { host, port })
    }

    fn add_default_headers(&self, headers: &mut Headers, authority: &str, origin: Option<Origin>) {
        let fixed = |text, is_wanted: bool| is_wanted.then(|| HeaderValue::from_static(text));
        let is_http1 = matches!(self.version.value, None | Some(HttpVersion::Http1));
        // Some servers refuse these methods without a length.
        let lacks_body = !self.body.given
            && matches!(
                self.method.value,
                Some(Method::POST | Method::PUT | Method::PATCH)
            );
        let defaults = [
            (header::HOST, sensitive(authority)),
            (
                header::USER_AGENT,
                fixed(concat!("felis/", env!("CARGO_PKG_VERSION")), true),
            ),
            (
                header::ACCEPT,
                fixed("application/json", self.response_jq.given),
            ),
            (
                header::CONNECTION,
                fixed("close", is_http1 && !self.keep_alive.is_on()),
            ),
            (header::CONTENT_LENGTH, fixed("0", lacks_body)),
            (
                header::AUTHORIZATION,
                origin.and_then(|origin| origin.authorization),
            ),
        ];
        headers::add_missing(headers, defaults);
    }
}

/// What the headers that are known to carry a secret hold, less a scheme such as `Bearer`.
fn credentials(headers: &Headers) -> impl Iterator<Item = String> {
    let secret = [
        header::AUTHORIZATION,
        header::PROXY_AUTHORIZATION,
        header::COOKIE,
    ];
    headers
        .iter()
        .filter(move |(name, _)| secret.contains(name))
        .filter_map(|(_, value)| Some(value.to_str().ok()?.rsplit(' ').next()?.to_owned()))
}
