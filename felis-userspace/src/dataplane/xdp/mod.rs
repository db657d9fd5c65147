//! The packet filter, from userspace.
//!
//! Loading a [`Filter`] gives one handle for each job. The [`Program`] attaches to interfaces, the
//! [`Gate`] opens and closes prefixes, the [`Stager`] builds the next table aside, the
//! [`BlockTableWriter`] installs the blocks, and the [`Meter`] reads the counters.
//! In a take-over, the [`CounterImporter`] brings the old ones along.
//! In a site, the [`Relay`] says which nodes the filter may ask, and has its [`Flows`]. The [`Tap`] gives a
//! [`SampledPacket`] for each sample.

mod attach;
mod barrier;
mod block_counters;
mod block_writer;
mod counters;
mod debug_log;
mod flows;
mod gap_guard;
mod gate;
mod inherit;
mod layout;
mod levels;
mod load;
mod mapping;
mod meter;
mod on_demand;
pub mod pins;
mod placement;
mod ranges;
mod relay;
mod relay_maps;
mod root;
mod sampled;
mod source_pages;
mod source_table;
mod stage;
mod sys;
mod table;
mod tap;
mod vip_filters;

pub use felis_ebpf::{
    counters::{Counter, Group},
    maps::Counters,
    tap::{SNAP_LENGTH, Verdict},
};

pub use self::{
    attach::{Attachment, Occupied, Program},
    block_writer::{BlockScope, BlockTableWriter},
    counters::{Counts, PageId},
    flows::Flows,
    gap_guard::GapGuard,
    gate::Gate,
    inherit::CounterImporter,
    layout::{FilterPrefix, HostAddresses},
    load::{Filter, KernelObjects, Options},
    meter::{Meter, TrafficReading, UnreadableFrames},
    relay::{EchoRecord, LiveNodes, Relay, RelayOptions, SavedRelay},
    relay_maps::{OversizeRing, RelayMaps, Rings, SearchRing},
    sampled::{Headers, SampledPacket},
    stage::{Staged, Stager},
    tap::{ChosenVips, Purpose, Subscription, Tap, TooManyWatchers},
};
