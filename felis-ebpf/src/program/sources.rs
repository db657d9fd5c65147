//! Judging a packet by its source address: first by its VIP's lists, and then by the blocks.

use felis_ebpf::{
    ip::RawAddress,
    maps::Target,
    sources::{BlockTable, ListMatch, Page, Pages, Scope, SourceIndex},
    vip_filter::{MAX_VIP_FILTERS, VipFilter},
};

use crate::{
    counters::count_blocked,
    maps::{felis_sources, flags_of, root},
};

struct SourcePages;

impl Pages for SourcePages {
    #[inline(always)]
    fn page(&self, number: u32) -> Option<&Page> {
        felis_sources.get_value(number, &0)
    }
}

/// What a source is to the target's VIP. A block that denies it counts the packet.
#[inline(always)]
pub fn judge(
    target: Target,
    filter: Option<&VipFilter>,
    source: RawAddress,
    is_ipv6: bool,
) -> ListMatch {
    let has_lists = filter.is_some_and(VipFilter::has_lists);
    if has_lists || root().blocks.active.is_set() {
        felis_judge_source(
            target.0,
            has_lists.into(),
            source.front,
            source.back,
            is_ipv6.into(),
        )
    } else {
        ListMatch::No
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn felis_judge_source(
    target: u32,
    has_lists: u32,
    front: u64,
    back: u64,
    is_ipv6: u32,
) -> ListMatch {
    const DENIED: u32 = ListMatch::Denied as u32;
    const TRUSTED: u32 = ListMatch::Trusted as u32;

    let (target, source, is_ipv6) = (Target(target), RawAddress { front, back }, is_ipv6 != 0);
    if has_lists != 0
        && let Some(position) = target.filter()
    {
        // The bank that the target came from, which may no longer be the one in use.
        let lists = &root().banks[usize::from(position >= MAX_VIP_FILTERS)].lists;
        match lists.lookup(&SourcePages, Scope(position), source, is_ipv6) {
            DENIED => return ListMatch::Denied,
            TRUSTED => return ListMatch::Trusted,
            _ => {}
        }
    }
    if is_blocked(target.slot(), source, is_ipv6) {
        ListMatch::Denied
    } else {
        ListMatch::No
    }
}

/// Whether a block drops the source's packets to this slot. If so, it counts the packet.
#[inline(always)]
pub fn is_blocked(slot: u32, source: RawAddress, is_ipv6: bool) -> bool {
    find_block(slot, source, is_ipv6)
        .map(count_blocked)
        .is_some()
}

/// The number of the block that drops the source's packets to this slot.
#[inline(always)]
fn find_block(slot: u32, source: RawAddress, is_ipv6: bool) -> Option<u32> {
    let table @ BlockTable { index, .. } = root().blocks.in_use()?;
    let mut value = 0;
    if table.has_vip_scopes
        && let Some(scope) = index.get(&SourcePages, index.key_of_slot(slot))
    {
        value = index.lookup(&SourcePages, Scope(scope), source, is_ipv6);
    }
    if value == 0 && !flags_of(slot)?.is_own_address() {
        value = index.lookup(&SourcePages, Scope::ALL_VIPS, source, is_ipv6);
    }
    let number = value.checked_sub(1)?;
    (!(table.has_spared && is_spared(index, source, is_ipv6))).then_some(number)
}

#[inline(always)]
fn is_spared(index: &SourceIndex, source: RawAddress, is_ipv6: bool) -> bool {
    let key = index.key_of_spared(source, is_ipv6);
    index.get(&SourcePages, key).is_some()
}
