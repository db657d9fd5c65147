//! What becomes of a packet to a VIP.

use aya_ebpf::{bindings::xdp_action::XDP_DROP, programs::XdpContext};
use felis_ebpf::{counters::Counter, maps::Target, tap::Verdict};

use crate::{
    counters::{count, count_with_bytes},
    filtering, log,
    maps::{flags_of, root},
    outcome::Outcome,
    relay,
    rewrite::MAX_LINK_LENGTH,
    sampling,
};

/// What is still needed of a packet once its family no longer matters.
pub struct VipPacket<'a> {
    pub context: &'a XdpContext,
    pub link_length: usize,
    pub target: Target,
    pub length: u64,
    pub is_spared: bool,
}

impl VipPacket<'_> {
    /// Returns the action, or `None` for a hole.
    #[inline(always)]
    pub fn decide<const SITE: bool>(&self) -> Option<u32> {
        let slot = self.target.slot();
        let flags = flags_of(slot)?;
        let mut verdict = match (flags.is_closed(), self.is_spared) {
            (false, _) => Verdict::Passed,
            (true, true) => Verdict::Spared,
            (true, false) => Verdict::Withdrawn,
        };

        let may_be_kept = SITE && flags.keeps_connections() && self.link_length <= MAX_LINK_LENGTH;
        let has_rules = self.target.filter().is_some() || root().blocks.active.is_set();
        if has_rules && (may_be_kept || !verdict.is_drop()) {
            let filtered = filtering::apply(self.context, self.link_length, self.target);
            if filtered.is_drop() {
                return self.carry_out(if verdict.is_drop() { verdict } else { filtered });
            }
        }
        if may_be_kept {
            match relay::route(self.context, self.link_length, slot, verdict.is_drop()) {
                Outcome::Held if verdict.is_drop() => verdict = Verdict::Spared,
                outcome => {
                    if let Some(action) = outcome.action(self.context) {
                        return Some(action);
                    }
                }
            }
        }
        self.carry_out(verdict)
    }

    #[inline(always)]
    fn carry_out(&self, verdict: Verdict) -> Option<u32> {
        let slot = self.target.slot();
        sampling::offer(self.context, slot, verdict, self.length, 0);
        if verdict == Verdict::Withdrawn {
            log::dropped(slot);
        }
        let Some(counter) = verdict.filter_counter() else {
            return count(slot, verdict.is_drop(), self.length);
        };
        count_with_bytes(slot, counter, Counter::FilteredBytes, self.length);
        Some(XDP_DROP)
    }
}
