//! Dropping the packets of kept connections while an interface is between two attachments. Without
//! the filter, the stack would reset those that are relayed.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{
        SchedClassifier, TcAttachType,
        tc::{self, SchedClassifierLink},
    },
};

use super::relay::Relay;
use crate::{clock::Moment, sync::lock};

/// A driver that takes longer has its link down meanwhile.
const MAX_GAP: Duration = Duration::from_secs(2);

pub struct GapGuard {
    /// The object, with the program `PROGRAM` loaded.
    pub(super) object: Arc<Mutex<Ebpf>>,
    pub(super) relay: Arc<Relay>,
}

impl GapGuard {
    pub(super) const PROGRAM: &str = "felis_gap_guard";

    /// Guards the interface until the result is dropped.
    pub fn attach(&self, interface: &str) -> Result<SchedClassifierLink> {
        let ends = Moment::from(Instant::now() + MAX_GAP);
        self.relay.site().gap_ends.set(ends.nanoseconds());

        let mut object = lock(&self.object);
        let program = object.program_mut(Self::PROGRAM);
        let program: &mut SchedClassifier = program
            .context("the object lacks its program")?
            .try_into()?;
        let link = program
            .attach(interface, TcAttachType::Ingress)
            .or_else(|_| {
                // Before Linux 6.6, a tc program needs a qdisc.
                tc::qdisc_add_clsact(interface)?;
                anyhow::Ok(program.attach(interface, TcAttachType::Ingress)?)
            })?;
        Ok(program.take_link(link)?)
    }
}
