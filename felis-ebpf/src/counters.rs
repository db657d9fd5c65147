//! Every counter that the program keeps for a slot.
//!
//! A [`Counter`] belongs to a [`Group`], and each group has a per-CPU map whose values are its
//! counters in order. A take-over reads a predecessor's maps, so only add to the end of a group.

use crate::maps::SLOTS;

macro_rules! counters {
    ($($(#[$group_doc:meta])* $group:ident { $($(#[$doc:meta])* $counter:ident,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Group {
            $($(#[$group_doc])* $group,)*
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($($(#[$doc])* $counter,)*)*
        }

        impl Group {
            pub const ALL: &[Self] = &[$(Self::$group,)*];

            #[inline(always)]
            pub const fn counters(self) -> &'static [Counter] {
                match self {
                    $(Self::$group => &[$(Counter::$counter,)*],)*
                }
            }
        }

        impl Counter {
            pub const ALL: &[Self] = &[$($(Self::$counter,)*)*];

            #[inline(always)]
            pub const fn group(self) -> Group {
                match self {
                    $($(Self::$counter => Group::$group,)*)*
                }
            }
        }
    };
}

counters! {
    /// Every prefix has these. They are the fields of [`crate::maps::Counters`].
    Traffic {
        PassedPackets,
        PassedBytes,
        DroppedPackets,
        DroppedBytes,
    }
    /// Packets of a VIP with `keep_connections` whose connection is not held where they arrive.
    Relayed {
        /// Sent to the node that holds the connection.
        RelayedOut,
        /// Received from another node, for a connection here.
        RelayedIn,
        Unclaimed,
        /// Dropped, while the daemon searches in the filter's place.
        OverBudget,
        /// Did not fit in one packet to the holder.
        TooBig,
        /// Had a wrong checksum after being relayed.
        Corrupt,
        /// Dropped, because a node that might hold the connection could not be asked.
        InDoubt,
        RelayedOutBytes,
    }
    /// Packets that a VIP's `filter` or a block has dropped.
    Filtered {
        FilteredByPort,
        FilteredByRate,
        FilteredBySource,
        FilteredBySourcePort,
        FilteredFragments,
        FilteredBytes,
    }
}

impl Group {
    pub const MAX_WIDTH: usize = 8;

    /// How many counters the group has.
    #[inline(always)]
    pub const fn width(self) -> usize {
        self.counters().len()
    }

    /// How many slots one of the group's maps holds. A group that few VIPs use is split into pages,
    /// each made when it is first needed.
    #[inline(always)]
    pub const fn slots_per_page(self) -> u32 {
        match self {
            Self::Traffic | Self::Relayed => SLOTS,
            Self::Filtered => 2048,
        }
    }
}

impl Counter {
    /// The counter's position in its group.
    #[inline(always)]
    pub const fn index(self) -> usize {
        self as usize - self.group().counters()[0] as usize
    }
}

/// One group's counts for one slot, which a successor adds to its own.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Inherited {
    pub slot: u64,
    pub group: u64,
    pub counts: [u64; Group::MAX_WIDTH],
}

impl Inherited {
    /// How many entries one run of `felis_inherit` takes.
    pub const BATCH: usize = 32;
}
