//! Giving up what is no longer needed. Capabilities belong to a thread, and new threads inherit
//! them, so this is done before any other thread that lasts is started.

use std::{ffi::CString, io, os::unix::fs::MetadataExt, path::Path};

use nix::unistd::{Gid, Uid, User, geteuid, initgroups, setgid, setgroups, setuid};
use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit},
    thread::{self, CapabilitySet, CapabilitySets},
};

/// What the running daemon may still need.
pub struct NeededPrivileges<'a> {
    pub filter: bool,
    /// Whether the daemon opens sockets on a port below 1024 as it goes.
    pub low_port: bool,
    /// The files that the daemon goes on reading and writing.
    pub files: Vec<(&'a Path, Access)>,
}

/// Keeps, of what this thread has, only what `needs` calls for. Returns what that is.
pub fn reduce(needs: &NeededPrivileges) -> io::Result<CapabilitySet> {
    // A reload may bring `manage_address` or a `ping` check.
    let mut keep = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    // Before Linux 6.5, every bpf() call needs it where unprivileged BPF is off.
    keep.set(CapabilitySet::BPF, needs.filter);
    keep.set(CapabilitySet::NET_BIND_SERVICE, needs.low_port);

    let held = thread::capabilities(None)?;
    // An older container runtime does not know CAP_BPF, and can give only this in its place.
    let lacks_bpf = !held.permitted.contains(CapabilitySet::BPF);
    keep.set(CapabilitySet::SYS_ADMIN, needs.filter && lacks_bpf);

    // Root without CAP_DAC_OVERRIDE cannot open another user's private files, so see whether it has
    // to.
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

/// Whether this thread has the capabilities that it takes to load the filter.
pub fn may_load_filter() -> bool {
    let enough = [
        CapabilitySet::NET_ADMIN | CapabilitySet::BPF | CapabilitySet::PERFMON,
        CapabilitySet::SYS_ADMIN,
    ];
    thread::capabilities(None)
        .is_ok_and(|held| enough.iter().any(|set| held.effective.contains(*set)))
}

pub fn has_seccomp_filter() -> bool {
    thread::secure_computing_mode() == Ok(thread::SecureComputingMode::Filter)
}

/// Gives up every capability, in a helper process. It leaves the bounding set alone: the kernel
/// refuses to start a program such as `ping` whose file asks for a capability that is not in it.
pub fn give_up_all() -> io::Result<()> {
    // Starting a program has undone the daemon's own setting.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    hold_only(CapabilitySet::empty())?;
    Ok(())
}

/// If this is root and the file is another user's, becomes that user. The capabilities stay.
pub fn become_owner_of(path: &Path) -> io::Result<()> {
    let owner = path.metadata().map_or(0, |about| about.uid());
    // A container may have no list of users to look in.
    if owner == 0 {
        return Ok(());
    }
    match User::from_uid(owner.into())? {
        Some(user) => become_user(user.uid, user.gid),
        None => Ok(()),
    }
}

/// If this is root, becomes that user. The capabilities stay. There must be no other thread yet.
pub fn become_user(user: Uid, group: Gid) -> io::Result<()> {
    if !geteuid().is_root() || user.is_root() {
        return Ok(());
    }

    let held = thread::capabilities(None)?;
    thread::set_keep_capabilities(true)?;
    match User::from_uid(user)? {
        Some(known) => initgroups(&CString::new(known.name)?, group)?,
        None => setgroups(&[])?,
    }
    setgid(group)?;
    setuid(user)?;
    Ok(thread::set_capabilities(None, held)?)
}

/// Gives up every other capability of this thread for good, and passes none to the programs that it
/// starts.
pub fn keep_only(keep: CapabilitySet) -> io::Result<CapabilitySet> {
    if thread::capabilities(None)?
        .effective
        .contains(CapabilitySet::SETPCAP)
    {
        // Bits that this kernel does not know are refused, which is as good.
        for unwanted in CapabilitySet::all().difference(keep).iter() {
            thread::remove_capability_from_bounding_set(unwanted).ok();
        }
    }
    hold_only(keep)
}

fn hold_only(keep: CapabilitySet) -> io::Result<CapabilitySet> {
    let held = thread::capabilities(None)?;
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
