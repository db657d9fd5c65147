//! What the API asks of the daemon.

use serde::Deserialize;
use tokio::sync::oneshot;

use crate::{
    config::{Name, Percent},
    engine::{CheckId, Drain, Report},
    status::{
        blocks::{BlockChange, BlockOutcome},
        view,
    },
};

/// A change that a client asks for. The daemon carries it through even if the client goes away.
pub enum ApiCommand {
    Reload {
        mode: ReloadMode,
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
    /// Scales a VIP's weight or, without one, those of all.
    Weight {
        vip: Option<Name>,
        percent: Percent,
        reply: oneshot::Sender<anyhow::Result<()>>,
    },
    Blocks {
        change: BlockChange,
        /// Who asks.
        by: Option<String>,
        reply: oneshot::Sender<anyhow::Result<BlockOutcome>>,
    },
    /// Probes out of turn. There is no reply if the check is stopped first.
    Probe {
        check: CheckId,
        reply: oneshot::Sender<Report>,
    },
}

/// How to reload. This is also the query of the request.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReloadMode {
    pub dry_run: bool,
    /// Whether to try the changed checks first.
    pub safe: bool,
}
