//! The events of `/api/v1/capture`.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::store::StatusStore;
use crate::{
    clock::Moment,
    config::Name,
    dataplane::xdp::{SampledPacket, Verdict},
    text::Base64,
};

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    /// The first event. No later packet goes unnoticed, unless felis says why one might.
    Started {
        blind_spot: Option<String>,
    },
    Packet(Packet),
}

#[derive(Serialize, Deserialize)]
pub struct Packet {
    pub at: Timestamp,
    pub interface: String,
    pub vip: Name,
    /// `pass`, `drop` or `relay`.
    pub verdict: String,
    pub reason: String,
    pub length: u32,
    pub frame: Base64,
    /// How many were left out since the last one that is like it.
    pub skipped: u64,
}

impl Packet {
    pub fn of(sampled: SampledPacket, store: &StatusStore) -> Self {
        let (verdict, reason) = match sampled.verdict {
            Verdict::Passed => ("pass", "open"),
            Verdict::Spared => ("pass", "spared"),
            Verdict::RelayedIn => ("pass", "relayed"),
            Verdict::RelayedOut => ("relay", "moved"),
            Verdict::Withdrawn => ("drop", "withdrawn"),
            Verdict::Port => ("drop", "port"),
            Verdict::Rate => ("drop", "rate"),
            Verdict::Source => ("drop", "source"),
            Verdict::SourcePort => ("drop", "source-port"),
            Verdict::Fragment => ("drop", "fragment"),
            Verdict::InDoubt => ("drop", "doubt"),
            Verdict::TooBig => ("drop", "too-big"),
            Verdict::Corrupt => ("drop", "checksum"),
        };
        let age = Moment::from(Instant::now())
            .nanoseconds()
            .saturating_sub(sampled.at);
        let index = sampled.interface;
        let name = store
            .inputs
            .network
            .read(|network| Some(network.link_at(index)?.name.clone()));
        Self {
            at: Timestamp::now() - Duration::from_nanos(age),
            interface: name.unwrap_or_else(|| format!("if{index}")),
            vip: sampled.vip,
            verdict: verdict.into(),
            reason: reason.into(),
            length: sampled.length,
            frame: Base64(sampled.frame),
            skipped: sampled.stands_for.saturating_sub(1),
        }
    }
}
