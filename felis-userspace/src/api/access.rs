//! Who may do what.

use std::net::IpAddr;

use http::{HeaderName, Method, StatusCode, header, request::Parts, uri::Authority};
use subtle::ConstantTimeEq;

use crate::{config::Api, status::snapshot::hostname};

/// The route that shows what clients send, and so takes the same rights as a drain.
pub const CAPTURE: &str = "/api/v1/capture";

/// Where a request came from.
#[derive(Clone, Copy, Debug)]
pub enum Caller {
    /// The Unix socket, whose file mode has already decided who may connect.
    Socket,
    Tcp(IpAddr),
}

impl std::fmt::Display for Caller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Socket => f.write_str("the socket"),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

pub fn authorize(
    request: &Parts,
    caller: Caller,
    api: &Api,
) -> Result<(), (StatusCode, &'static str)> {
    let Caller::Tcp(address) = caller else {
        return Ok(());
    };
    let text = |name: HeaderName| {
        request
            .headers
            .get(name)
            .map(|value| value.to_str().unwrap_or("?"))
    };
    if has_token(request, api) {
        return Ok(());
    }

    let path = request.uri.path();
    let is_read = matches!(request.method, Method::GET | Method::HEAD) && path != CAPTURE;
    // Probes and scrapers call a node by whatever name their discovery gives it.
    let by_any_name =
        matches!(path, "/healthz" | "/readyz") || path == "/metrics" && !address.is_loopback();
    if !by_any_name && text(header::HOST).is_some_and(|host| !is_our_name(host, api)) {
        return Err((
            StatusCode::FORBIDDEN,
            "unknown host name; use an address, or list the name in api.allowed_hosts",
        ));
    }
    let is_ours =
        |origin: &str| origin.split_once("://").map(|(_, host)| host) == text(header::HOST);
    let is_foreign = text(header::ORIGIN).is_some_and(|origin| !is_ours(origin))
        || text(HeaderName::from_static("sec-fetch-site"))
            .is_some_and(|site| !matches!(site, "same-origin" | "none"));

    if is_read {
        Ok(())
    } else if api.token.is_some() {
        Err((
            StatusCode::UNAUTHORIZED,
            "this needs api.token as a bearer token",
        ))
    } else if is_foreign {
        Err((
            StatusCode::FORBIDDEN,
            "another site's page may not change anything",
        ))
    } else if request.method == Method::POST && address.is_loopback() {
        Ok(())
    } else {
        Err((
            StatusCode::FORBIDDEN,
            "use the Unix socket, or set api.token and send it as a bearer token",
        ))
    }
}

/// Which queue a large reply waits in.
#[derive(Clone, Copy)]
pub enum Urgency {
    Normal,
    /// A read that is part of a change, as in `felis drain`. It must not wait behind other readers.
    Urgent,
}

/// The queue for a request. Only a client that may make any change can ask for `Priority: u=0` (RFC
/// 9218).
pub fn urgency(request: &Parts, caller: Caller, api: &Api) -> Urgency {
    let is_asked_for = request
        .headers
        .get("priority")
        .is_some_and(|value| value == "u=0");
    if is_asked_for && (matches!(caller, Caller::Socket) || has_token(request, api)) {
        Urgency::Urgent
    } else {
        Urgency::Normal
    }
}

fn has_token(request: &Parts, api: &Api) -> bool {
    let authorization = request.headers.get(header::AUTHORIZATION);
    let offered = authorization.and_then(|value| value.to_str().ok()?.split_once(' '));
    offered
        .zip(api.token.as_ref())
        .is_some_and(|((scheme, offered), token)| {
            scheme.eq_ignore_ascii_case("bearer") && is_same(token.expose(), offered.trim())
        })
}

/// Whether a `Host` header names this node. A page that has pointed its own DNS name at us (DNS
/// rebinding) still sends that name.
fn is_our_name(host: &str, api: &Api) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name == "localhost"
            || name.eq_ignore_ascii_case(&hostname())
            || api.allowed_hosts.contains(&name)
    })
}

/// Compares two tokens in a time that depends only on the length of `offered`.
fn is_same(token: &str, offered: &str) -> bool {
    let stretched: Vec<u8> = token.bytes().cycle().take(offered.len()).collect();
    (stretched.ct_eq(offered.as_bytes()) & token.len().ct_eq(&offered.len())).into()
}
