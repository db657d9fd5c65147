//! What the API asks of the daemon.

use tokio::sync::oneshot;

use crate::{
    config::Name,
    engine::{CheckId, Drain, Report},
    status::view,
};

/// A change that a client asks for. The daemon carries it through even if the client goes away.
pub enum ApiCommand {
    Reload {
        dry_run: bool,
        reply: oneshot::Sender<view::Reload>,
    },
    /// Sets or lifts a VIP's lock or, without one, the node's.
    Drain {
        vip: Option<Name>,
        drain: Option<Drain>,
        /// Whether to drain even the site's last healthy route.
        force: bool,
        reply: oneshot::Sender<anyhow::Result<()>>,
    },
    /// Probes out of turn. There is no reply if the check is stopped first.
    Probe {
        check: CheckId,
        reply: oneshot::Sender<Report>,
    },
}
