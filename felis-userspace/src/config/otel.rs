//! The `otel` section, whose keys are pathosd's.

use std::collections::BTreeMap;

use http::{Uri, uri::PathAndQuery};

use super::{
    Endpoint, Host, Name, Secret,
    check::{Headers, Tls, Trust, resolve_headers},
    declare::{keywords, table},
    reader::{Key, Reader},
    value::{At, Scalar},
};

table!(OtelTable {
    /// Whether to export, where there is an endpoint. Default true.
    enabled: bool,
    /// The collector: `grpc://`, `grpcs://`, `http://` or `https://`, a host and a port.
    endpoint: CollectorUrl,
    /// Accept any certificate.
    insecure: bool,
    /// Sent with every request.
    headers: BTreeMap<String, At<Secret>>,
    /// Default felis.
    service_name: Name,
    /// What differs for spans.
    traces: SignalTable,
    /// What differs for metrics.
    metrics: SignalTable,
    /// What differs for the log.
    logs: SignalTable,
});

table!(SignalTable {
    /// Default: as for all.
    enabled: bool,
    /// Default: as for all.
    endpoint: CollectorUrl,
    /// Default: as for all.
    insecure: bool,
    /// Added to those for all.
    headers: BTreeMap<String, At<Secret>>,
});

keywords!(Signal {
    Traces = "traces",
    Metrics = "metrics",
    Logs = "logs",
});

#[derive(Clone, Debug, PartialEq)]
pub struct Otel {
    pub service_name: Name,
    /// Where each signal goes. There is at least one.
    pub collectors: BTreeMap<Signal, Collector>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Collector {
    pub server: Endpoint,
    pub is_grpc: bool,
    pub tls: Option<Tls>,
    /// The URL's path. `None` is the signal's usual one.
    pub path: Option<PathAndQuery>,
    pub headers: Headers,
}

#[derive(Clone)]
pub(super) struct CollectorUrl {
    server: Endpoint,
    is_grpc: bool,
    has_tls: bool,
    path: Option<PathAndQuery>,
}

impl Scalar for CollectorUrl {
    const SECRET: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected grpc://, grpcs://, http:// or https://, a host and a port";
        let url: Uri = text.parse().map_err(|_| EXPECTED)?;
        let scheme = url.scheme_str().unwrap_or_default().to_ascii_lowercase();
        let (is_grpc, has_tls, default_port) = match scheme.as_str() {
            "grpc" => (true, false, 4317),
            "grpcs" => (true, true, 443),
            "http" => (false, false, 80),
            "https" => (false, true, 443),
            _ => return Err(EXPECTED.into()),
        };
        let authority = url.authority().ok_or(EXPECTED)?;
        if authority.as_str().contains('@') {
            return Err("give credentials in `headers`".into());
        }
        let has_port = authority.as_str().len() > authority.host().len();
        let port = if has_port {
            authority.port_u16().ok_or(EXPECTED)?
        } else {
            default_port
        };
        Ok(Self {
            server: Endpoint {
                host: Host::parse(authority.host())?,
                port,
            },
            is_grpc,
            has_tls,
            path: url
                .path_and_query()
                .filter(|path| !is_grpc && *path != "/")
                .cloned(),
        })
    }
}

impl OtelTable {
    /// Resolves the section. `None` if nothing is to be exported.
    pub fn resolve(self, reader: &mut Reader) -> Option<Otel> {
        let common_headers = resolve_headers(self.headers, reader);
        let mut collectors = BTreeMap::new();
        let mut sharing_a_path = 0;
        let tables: [Key<SignalTable>; 3] = [self.traces, self.metrics, self.logs];
        for (signal, table) in Signal::ALL.iter().zip(tables) {
            let mut table = table.or_empty(reader)?;
            table.enabled.inherit(&self.enabled);
            let is_shared = !table.endpoint.given;
            table.endpoint.inherit(&self.endpoint);
            table.insecure.inherit(&self.insecure);
            let mut headers = resolve_headers(table.headers, reader);
            for header in &common_headers {
                if headers.iter().all(|(name, _)| *name != header.0) {
                    headers.push(header.clone());
                }
            }

            let is_enabled = table.enabled.or(true);
            if let Some(url) = table.endpoint.value
                && is_enabled
            {
                sharing_a_path += usize::from(is_shared && url.path.is_some());
                collectors.insert(*signal, url.with(table.insecure.is_on(), headers));
            }
        }

        if sharing_a_path > 1 {
            reader.warn(
                self.endpoint.span,
                "a path is used as it is, so every signal goes to this one; leave it out for \
                 /v1/traces, /v1/metrics and /v1/logs, or give each signal its own `endpoint`",
            );
        }
        if collectors.is_empty() {
            return None;
        } else if !cfg!(feature = "otel") {
            return reader.refuse(self.span, "this felis was built without the feature `otel`");
        }
        Some(Otel {
            service_name: self.service_name.or("felis".into()),
            collectors,
        })
    }
}

impl CollectorUrl {
    fn with(self, is_insecure: bool, headers: Headers) -> Collector {
        let tls = self.has_tls.then(|| Tls {
            trust: if is_insecure {
                Trust::Anyone
            } else {
                Trust::System
            },
            server_name: self.server.host.clone(),
            identity: None,
        });
        Collector {
            server: self.server,
            is_grpc: self.is_grpc,
            tls,
            path: self.path,
            headers,
        }
    }
}
