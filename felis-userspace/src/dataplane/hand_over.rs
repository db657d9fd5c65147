//! The interfaces' part in a take-over.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::OwnedFd,
};

use anyhow::Result;
use aya::programs::tc::SchedClassifierLink;
use serde::{Deserialize, Serialize};

use super::{
    interfaces::{InterfaceStatus, Interfaces},
    mode_change::{SavedAttachment, ensure_mode_is_possible},
    placement::Refusals,
    uplinks::SavedUplinks,
    xdp::Attachment,
};
use crate::{
    config::{Xdp, XdpMode},
    host::{Link, netdev},
    sync::lock,
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SavedInterfaces {
    /// The attachments, by interface index.
    attachments: BTreeMap<u32, SavedAttachment>,
    statuses: Vec<InterfaceStatus>,
    named: BTreeMap<String, u32>,
    refusals: Refusals,
    uplinks: SavedUplinks,
    #[serde(default)]
    suspended_gro: BTreeSet<(u32, String)>,
}

impl SavedInterfaces {
    /// Fails if a take-over with these settings would be refused for its mode.
    pub fn ensure_mode_is_possible(&self, xdp: &Xdp) -> Result<()> {
        let names: Vec<&str> = match &xdp.interfaces {
            Some(named) => named.iter().map(|name| &*name.0).collect(),
            None => self
                .statuses
                .iter()
                .filter(|status| status.attached)
                .map(|status| &*status.name)
                .collect(),
        };
        for name in names {
            let index = nix::net::if_::if_nametoindex(name).unwrap_or_default();
            let present = self.attachments.get(&index);
            // Any other interface can be tried, so only a certain "no" counts there.
            if present.is_some() || netdev::has_native_xdp(index).is_ok() {
                ensure_mode_is_possible(xdp.mode, name, index, present)?;
            }
        }
        Ok(())
    }

    /// Whether the filter has to be detached and attached again somewhere.
    pub fn must_change_mode(&self, wanted: XdpMode) -> bool {
        self.attachments
            .values()
            .any(|attachment| !attachment.satisfies(wanted))
    }
}

impl Interfaces {
    pub fn save(&self) -> SavedInterfaces {
        let mut attachments = BTreeMap::new();
        for (index, attachment) in &*lock(&self.attachments) {
            let saved = SavedAttachment {
                is_native: attachment.mode == XdpMode::Native,
                fallback: attachment.fallback.clone(),
            };
            attachments.insert(*index, saved);
        }
        SavedInterfaces {
            attachments,
            statuses: self.statuses.borrow().clone(),
            named: self.named.clone().unwrap_or_default(),
            refusals: self.refusals.clone(),
            uplinks: self.finder.save(),
            suspended_gro: self.gro.0.clone(),
        }
    }

    /// Leaves the host as it is, since it is now a successor's.
    pub fn abandon(mut self) {
        self.gro.0.clear();
    }

    /// Other handles on the links, by interface index.
    pub fn links(&self) -> io::Result<BTreeMap<u32, OwnedFd>> {
        let attachments = lock(&self.attachments);
        let links = attachments
            .iter()
            .map(|(index, attachment)| Ok((*index, attachment.link.try_clone()?)));
        links.collect()
    }

    /// Takes note of a predecessor's interfaces, so that `attach` leaves them alone.
    pub fn expect(&mut self, saved: &SavedInterfaces) {
        self.awaited = saved.attachments.clone();
        self.statuses.send_replace(saved.statuses.clone());
        for (name, index) in self.named.iter_mut().flatten() {
            *index = saved.named.get(name).copied().unwrap_or_default();
        }
        self.refusals.clone_from(&saved.refusals);
        self.finder.restore(saved.uplinks.clone());
    }

    /// Puts our program on each of the predecessor's links. One in another mode is attached afresh
    /// at the next update.
    pub fn adopt(&mut self, saved: &SavedInterfaces, links: BTreeMap<u32, OwnedFd>) {
        self.awaited.clear();
        self.gro.0.extend(saved.suspended_gro.iter().cloned());
        for (index, link) in links {
            let Some(saved) = saved.attachments.get(&index) else {
                continue;
            };
            if !saved.satisfies(self.mode) {
                self.outdated.insert(index);
            }
            let attachment = Attachment {
                mode: saved.mode(),
                fallback: if self.mode == XdpMode::Auto {
                    saved.fallback.clone()
                } else {
                    None
                },
                link,
            };
            match self.program.replace_on(&attachment) {
                Ok(()) => {
                    lock(&self.attachments).insert(index, attachment);
                }
                Err(error) => {
                    tracing::warn!(index, %error, "cannot swap the filter; attaching it afresh");
                    attachment.detach();
                }
            }
        }
    }

    /// Guards the interfaces whose mode is about to change, until the result is dropped.
    pub(super) fn guard_outdated(&self) -> Vec<SchedClassifierLink> {
        let Some(gap_guard) = &self.gap_guard else {
            return Vec::new();
        };
        let links = self.outdated.iter().filter_map(|index| {
            self.network
                .read(|network| network.link_at(*index).cloned())
        });
        let guard = |link: Link| {
            let warn = |error: &anyhow::Error| {
                tracing::warn!(
                    interface = link.name,
                    "relayed connections may be reset while the mode changes: {error:#}"
                );
            };
            gap_guard.attach(&link.name).inspect_err(warn).ok()
        };
        links.filter_map(guard).collect()
    }
}
