//! The packet filter, from userspace.
//!
//! Loading a [`Filter`] gives one handle for each job. The [`Program`] attaches to interfaces, the
//! [`Gate`] opens and closes prefixes, the [`Stager`] builds the next table aside, and the
//! [`Meter`] reads the counters.

mod attach;
mod gate;
mod layout;
mod levels;
mod load;
mod meter;
mod pin;
mod root;
mod stage;
mod sys;
mod table;

pub use felis_ebpf::maps::Counters;

pub use self::{
    attach::{Attachment, Program},
    gate::Gate,
    layout::{FilterPrefix, HostAddresses},
    load::{Filter, KernelObjects, Options},
    meter::{Meter, TrafficReading},
    pin::Pins,
    stage::{Staged, Stager},
};
