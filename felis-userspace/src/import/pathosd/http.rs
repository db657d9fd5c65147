//! Keeping the request of pathosd's `http` check.
//!
//! pathosd sets `Host` in a way that Go ignores. What is sent is the TLS name if it has one, or else
//! the host that it connects to, and always the port.

use std::net::{IpAddr, Ipv6Addr};

use http::Uri;
use toml_edit::Table;

use crate::import::draft::TableExt;

pub(super) fn keep_request(http: &mut Table, prefix: &str, notes: &mut Vec<String>) {
    let proxy = http.text("proxy");
    if let Some(proxy) = &proxy {
        if !proxy.starts_with("http://") && !proxy.starts_with("%{") {
            notes.push("felis has only http:// proxies, and will refuse this one".into());
        }
        // pathosd overlooks this key here.
        http.remove("tls_server_name");
    }
    let Some(url) = Origin::of(&http.text("url").unwrap_or_default()) else {
        notes.push(
            "its `url` could not be read. pathosd sent the VIP as `Host` unless it had a TLS name, \
             and felis sends the URL's host"
                .into(),
        );
        return;
    };
    if url.has_login {
        notes.push("pathosd did not send the login in its `url`, and felis does".into());
    }

    let scheme = http
        .text("proto")
        .or(url.scheme.clone())
        .unwrap_or("http".into());
    let is_tls = scheme == "https";
    let port = http.text("port").filter(|port| port != "0").or(url.port);
    let port = port.unwrap_or_else(|| {
        let default_port = if is_tls { 443 } else { 80 };
        if url.scheme.is_some_and(|of_url| of_url != scheme) {
            http.spell_out("port", default_port, "pathosd goes by `proto`");
        }
        default_port.to_string()
    });

    let url_name = url
        .host
        .clone()
        .filter(|host| host.parse::<IpAddr>().is_err());
    let vip = prefix.split('/').next().unwrap_or_default();
    let name = match (&proxy, is_tls) {
        (Some(_), _) => http.text("host").or(url_name),
        (None, true) => http
            .text("tls_server_name")
            .or(url_name)
            .or(http.text("host")),
        (None, false) => http.text("tls_server_name").or(http.text("host")),
    };
    let name = name.unwrap_or(vip.into());
    let is_named_otherwise = url.host.is_some_and(|host| host != name);
    if is_tls && is_named_otherwise && !http.contains_key("tls_server_name") {
        http.spell_out("tls_server_name", &name, "the name that pathosd verified");
    }

    let headers = http.child("headers");
    let count = headers.len();
    headers.retain(|key, _| !key.eq_ignore_ascii_case("host"));
    if headers.len() < count || is_named_otherwise {
        notes.push(
            "pathosd did not send the `Host` that its check names. The one that it sent is kept; \
             see `headers.Host`"
                .into(),
        );
    }
    let authority = match name.parse::<Ipv6Addr>() {
        Ok(_) => format!("[{name}]:{port}"),
        Err(_) => format!("{name}:{port}"),
    };
    headers.spell_out("Host", authority, "what pathosd sent");
}

/// What a URL has before its path.
#[derive(Default)]
struct Origin {
    scheme: Option<String>,
    host: Option<String>,
    port: Option<String>,
    has_login: bool,
}

impl Origin {
    /// `None` if the URL is malformed, or has a placeholder before its path.
    fn of(url: &str) -> Option<Self> {
        if url.is_empty() || url.starts_with('/') {
            return Some(Self::default());
        }
        let (scheme, rest) = url.split_once("://")?;
        let authority = rest.split(['/', '?', '#']).next()?;
        let server = authority.rsplit('@').next()?;
        let parsed: Uri = format!("{scheme}://{server}").parse().ok()?;
        Some(Self {
            scheme: Some(scheme.to_ascii_lowercase()),
            host: Some(parsed.host()?.trim_matches(['[', ']']).into()),
            port: parsed.port().map(|port| port.to_string()),
            has_login: server != authority,
        })
    }
}
