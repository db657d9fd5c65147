//! Giving up what is no longer needed. Capabilities belong to a thread, and new threads inherit
//! them, so this is done before any other thread that lasts is started.

use std::{io, path::Path};

use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit},
    thread::{self, CapabilitySet, CapabilitySets},
};

/// What the running daemon may still need.
pub struct Needs<'a> {
    pub filter: bool,
    /// What it goes on reading and writing.
    pub files: Vec<(&'a Path, Access)>,
}

/// Keeps, of what this thread has, only what `needs` calls for. Returns what that is.
pub fn reduce(needs: &Needs) -> io::Result<CapabilitySet> {
    // A reload may bring `manage_address` or a `ping` check.
    let mut keep = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    // Before Linux 6.5, every bpf() call needs it where unprivileged BPF is off.
    keep.set(CapabilitySet::BPF, needs.filter);

    // Root without CAP_DAC_OVERRIDE cannot open another user's private files, so see whether it has
    // to.
    let held = thread::capabilities(None)?;
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: held.effective & keep,
            ..held
        },
    )?;
    let is_denied = |(path, access): &(&Path, Access)| {
        accessat(CWD, *path, *access, AtFlags::EACCESS) == Err(rustix::io::Errno::ACCESS)
    };
    keep.set(
        CapabilitySet::DAC_OVERRIDE,
        needs.files.iter().any(is_denied),
    );
    thread::set_capabilities(None, held)?;

    // Keeps `exec` checks, which run as the same user, out of our memory and environment.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    keep_only(keep)
}

/// Gives up every other capability of this thread for good, and passes none to the programs that it
/// starts.
pub fn keep_only(keep: CapabilitySet) -> io::Result<CapabilitySet> {
    let held = thread::capabilities(None)?;
    if held.effective.contains(CapabilitySet::SETPCAP) {
        // Bits that this kernel does not know are refused, which is as good.
        for unwanted in CapabilitySet::all().difference(keep).iter() {
            thread::remove_capability_from_bounding_set(unwanted).ok();
        }
    }

    // Without this, root would get everything back by starting a program.
    thread::set_no_new_privs(true)?;
    let kept = held.permitted & keep;
    thread::set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        },
    )?;
    Ok(kept)
}

/// Raises the limits on descriptors and on locked memory, which BPF maps counted against before
/// Linux 5.11. Returns the number of descriptors.
pub fn raise_limits() -> u64 {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        setrlimit(
            resource,
            Rlimit {
                current: maximum,
                maximum,
            },
        )
        .ok();
    }
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
