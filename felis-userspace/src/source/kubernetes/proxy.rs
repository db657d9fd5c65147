//! Asks this node's kube-proxy whether it is ready, and whether it has a path to a Service yet.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use serde::Deserialize;
use tokio::{
    net::TcpStream,
    sync::{mpsc, watch},
};

use crate::{
    clock,
    config::{Family, Name},
};

const HEALTH_PORT: u16 = 10256;
const INTERVAL: Duration = Duration::from_secs(1);
/// How often to ask while a path is awaited.
const SHORT_INTERVAL: Duration = Duration::from_millis(25);
const FALL: u32 = 3;
/// How long to wait for kube-proxy's rules. It may have made its rules before we heard of the
/// change, and then makes none after it. One that is well makes them within its `minSyncPeriod`,
/// which is 1 s unless set.
const SYNC_TIMEOUT: Duration = Duration::from_secs(2);

/// An address that has endpoints, and no route until kube-proxy has a path to them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AwaitedPath {
    pub address: IpAddr,
    pub since: Instant,
    /// Where kube-proxy says whether the Service has a ready endpoint on this node.
    pub health_port: Option<u16>,
}

#[derive(Clone, Default, PartialEq)]
pub struct ProxyQueries {
    pub paths: BTreeMap<(Name, Family), AwaitedPath>,
    /// The node's addresses. By default, kube-proxy answers for a Service only on these.
    pub node_addresses: Vec<IpAddr>,
}

pub enum ProxyUpdate {
    /// kube-proxy's readiness; `Err` gives the reason.
    Ready(Result<(), String>),
    HasPath(Name, AwaitedPath),
}

pub async fn poll<Update: From<ProxyUpdate>>(
    mut queries: watch::Receiver<ProxyQueries>,
    updates: mpsc::Sender<Update>,
) {
    let mut failures = 0;
    let mut well_since = None;
    while !updates.is_closed() {
        let asked = queries.borrow_and_update().clone();
        let mut hosts = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        hosts.extend(&asked.node_addresses);

        match get_from_any(&hosts, HEALTH_PORT).await {
            Ok(health) => {
                failures = 0;
                let health = Health::read(&health, *well_since.get_or_insert_with(Instant::now));
                updates.send(ProxyUpdate::Ready(Ok(())).into()).await.ok();
                for (service, path) in paths_made(&asked, &hosts, &health).await {
                    updates
                        .send(ProxyUpdate::HasPath(service, path).into())
                        .await
                        .ok();
                }
            }
            Err(error) => {
                failures += 1;
                well_since = None;
                if failures >= FALL {
                    let reason = format!("kube-proxy is not ready on port {HEALTH_PORT}: {error}");
                    updates
                        .send(ProxyUpdate::Ready(Err(reason)).into())
                        .await
                        .ok();
                }
                tokio::time::sleep(INTERVAL).await;
                continue;
            }
        }

        let is_recent = |path: &AwaitedPath| path.since.elapsed() < 2 * SYNC_TIMEOUT;
        if asked.paths.values().any(is_recent) {
            tokio::time::sleep(SHORT_INTERVAL).await;
        } else {
            tokio::time::timeout(INTERVAL, queries.changed()).await.ok();
        }
    }
}

async fn paths_made(
    asked: &ProxyQueries,
    hosts: &[IpAddr],
    health: &Health,
) -> Vec<(Name, AwaitedPath)> {
    const AT_ONCE: usize = 16;
    let mut synced = asked.paths.clone();
    synced.retain(|(_, family), path| health.has_synced(*family, path.since));

    let answers = stream::iter(synced).map(|((service, _), path)| async move {
        if let Some(port) = path.health_port {
            get_from_any(hosts, port).await.ok()?;
        }
        Some((service, path))
    });
    let answers: Vec<_> = answers.buffer_unordered(AT_ONCE).collect().await;
    answers.into_iter().flatten().collect()
}

/// What a 200 from kube-proxy shows. It gives one even before it has written any rule.
struct Health {
    well_since: Instant,
    /// When kube-proxy last wrote each family's rules. `None` from one that is too old to say.
    synced_at: Option<BTreeMap<String, FamilyStatus>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FamilyStatus {
    last_updated: Timestamp,
}

impl Health {
    fn read(body: &[u8], well_since: Instant) -> Self {
        #[derive(Deserialize)]
        struct Body {
            /// The time of the answer. It only tells a newer kube-proxy from an older, which spells
            /// the field another way.
            #[serde(rename = "lastUpdated")]
            _in_the_newer_form: Timestamp,
            #[serde(default)]
            status: BTreeMap<String, FamilyStatus>,
        }
        let body = serde_json::from_slice::<Body>(body).ok();
        Self {
            well_since,
            synced_at: body.map(|body| body.status),
        }
    }

    fn has_synced(&self, family: Family, since: Instant) -> bool {
        let has_had_time = since.max(self.well_since).elapsed() > SYNC_TIMEOUT;
        let Some(synced_at) = &self.synced_at else {
            return has_had_time;
        };
        synced_at.get(family.name()).is_some_and(|sync| {
            let has_ever = sync.last_updated > Timestamp::UNIX_EPOCH;
            sync.last_updated > clock::wall(since) || has_ever && has_had_time
        })
    }
}

/// The body of the first 200. The error is that of a host that listens, if any does.
async fn get_from_any(hosts: &[IpAddr], port: u16) -> Result<Bytes, String> {
    let mut errors = Vec::new();
    for host in hosts {
        match tokio::time::timeout(INTERVAL, get((*host, port).into())).await {
            Ok(Ok(body)) => return Ok(body),
            Ok(Err(error)) => errors.push(error),
            Err(_) => errors.push(anyhow!("it does not answer")),
        }
    }
    let error = errors.iter().min_by_key(|error| error.is::<io::Error>());
    Err(error.map(ToString::to_string).unwrap_or_default())
}

async fn get(server: SocketAddr) -> Result<Bytes> {
    const MAX_BYTES: usize = 16 << 10;
    let stream = TcpStream::connect(server).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let request = http::Request::get("/healthz")
        .header(http::header::HOST, server.to_string())
        .header(http::header::CONNECTION, "close")
        .body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        ensure!(
            response.status().is_success(),
            "it answers {}",
            response.status()
        );
        let body = Limited::new(response.into_body(), MAX_BYTES)
            .collect()
            .await;
        Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes())
    };
    tokio::join!(exchange, connection).0
}

#[test]
fn no_path_before_first_sync() {
    let now = Instant::now();
    let long_ago = now.checked_sub(2 * SYNC_TIMEOUT).unwrap();
    let has_synced = |status: &str, since| {
        let body = format!(r#"{{"lastUpdated": "2999-01-01T00:00:00Z", "status": {{{status}}}}}"#);
        Health::read(body.as_bytes(), long_ago).has_synced(Family::Ipv4, since)
    };
    let at = |year: &str| format!(r#""IPv4": {{"lastUpdated": "{year}-01-01T00:00:00Z"}}"#);
    assert!(!has_synced("", long_ago) && !has_synced(&at("0001"), long_ago));
    assert!(!has_synced(&at("2000"), now) && has_synced(&at("2000"), long_ago));
    assert!(has_synced(&at("2999"), now));

    let older = br#"{"lastUpdated": "2999-01-01 00:00:00 +0000 UTC m=+1.5"}"#;
    assert!(!Health::read(older, now).has_synced(Family::Ipv4, long_ago));
    assert!(Health::read(older, long_ago).has_synced(Family::Ipv4, long_ago));
}
