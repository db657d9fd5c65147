//! What becomes of a packet to a VIP.

use aya_ebpf::{bindings::xdp_action::XDP_DROP, programs::XdpContext};
use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};
use felis_ebpf::{counters::Counter, maps::Target, tap::Verdict};

use crate::{
    counters::{count, count_with_bytes, felis_counters},
    filtering,
    maps::{flags_of, root},
    outcome::Outcome,
    relay,
    rewrite::MAX_TAGS,
    sampling,
};

/// Which path a packet is on. The steps are the same on both: the fast one has them inline, and the
/// slow one calls them, or the verifier would check each for every way of parsing.
#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Fast,
    Slow,
}

/// What is still needed of a packet once its family no longer matters.
pub struct VipPacket<'a> {
    pub context: &'a XdpContext,
    pub path: Path,
    pub tags: usize,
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

        let may_be_kept = SITE && flags.keeps_connections() && self.tags <= MAX_TAGS;
        let has_rules = self.target.filter().is_some() || root().blocks.active.is_set();
        if has_rules && (may_be_kept || !verdict.is_drop()) {
            let filtered = self.apply_filter();
            if filtered.is_drop() {
                return self.carry_out(if verdict.is_drop() { verdict } else { filtered });
            }
        }
        if may_be_kept {
            match relay::felis_route(self.context.ctx, self.tags, slot, verdict.is_drop().into()) {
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
    fn apply_filter(&self) -> Verdict {
        match self.path {
            Path::Fast => filtering::apply_filter_to_plain(self.context, self.target),
            Path::Slow => filtering::felis_apply_filter(self.context.ctx, self.tags, self.target.0),
        }
    }

    #[inline(always)]
    fn carry_out(&self, verdict: Verdict) -> Option<u32> {
        let slot = self.target.slot();
        if self.path == Path::Slow {
            sampling::offer(self.context, slot, verdict, self.length, 0);
            self.log(verdict);
        }
        let Some(counter) = verdict.filter_counter() else {
            return count(slot, verdict.is_drop(), self.length);
        };
        count_with_bytes(slot, counter, Counter::FilteredBytes, self.length);
        Some(XDP_DROP)
    }

    /// Logs a drop. The level is fixed at load time, so the verifier deletes all this when it is
    /// off.
    #[inline(always)]
    fn log(&self, verdict: Verdict) {
        let slot = self.target.slot();
        if level_enabled(Level::Debug)
            && verdict == Verdict::Withdrawn
            && let Some(counters) = felis_counters.get(slot)
        {
            // Powers of two only, or a flood of packets would be a flood of lines.
            let number = counters.dropped_packets + 1;
            if number.is_power_of_two() {
                debug!(
                    self.context,
                    "dropped packet {} of slot {} on this CPU", number, slot
                );
            }
        }
    }
}
