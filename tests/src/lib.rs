//! Labs: hosts, routers, services and traffic in network namespaces, for the tests and for
//! `cargo xtask`.
//!
//! A lab belongs to the thread that makes it, which moves into mount and network namespaces of its
//! own. Nothing has a name outside them, so labs can run side by side, and vanish with their
//! processes however those end.
//!
//! A [`Lab`] makes [`Host`]s and joins them with cables; a [`Site`] is the usual pair, and a
//! [`Fleet`] is several nodes behind one router. [`Felis`],
//! [`Bird`] and [`Frr`] run on a host, a [`Service`] is something to check, and a [`Flow`] sends
//! real packets to a [`Sink`].
//!
//! A step that does not work panics, with what it was waiting for.

mod bird;
mod cgroup;
mod connections;
mod control_plane;
mod crowd;
mod felis;
mod fleet;
pub mod frame;
mod frr;
mod host;
pub mod http;
mod kubelet;
mod manual;
mod nginx;
mod process;
mod queries;
mod rack;
mod service;
mod site;
mod terminal;
mod traffic;

use std::{
    fmt::Debug,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::{Duration, Instant},
};

pub use self::{
    bird::{Bird, Route},
    connections::{Connection, Connections, UPLOAD},
    control_plane::ControlPlane,
    crowd::Crowd,
    felis::{Felis, Finished},
    fleet::{Fleet, FleetPlan},
    frr::Frr,
    host::{Host, Lab},
    kubelet::Kubelet,
    manual::{documented, samples},
    nginx::nginx,
    process::{Process, Signal, Usage},
    queries::Queries,
    rack::{Rack, RackSite},
    service::{Service, listen},
    site::Site,
    terminal::Terminal,
    traffic::{Flow, RawSocket, Sink},
};

/// How long anything that should happen may take on a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A variable with a folder in which to look for programs after PATH, which sudo would reset.
pub const MORE_PROGRAMS: &str = "FELIS_LAB_PROGRAMS";

static MORE_PROGRAMS_HERE: OnceLock<PathBuf> = OnceLock::new();

/// Does for this process what `MORE_PROGRAMS` does.
pub fn also_look_in(folder: &Path) {
    MORE_PROGRAMS_HERE.get_or_init(|| folder.into());
}

/// Finds a program, in the administrator's directories too, or a file by its absolute path.
pub fn which(name: &str) -> Option<PathBuf> {
    let path = format!(
        "{}:/usr/sbin:/sbin",
        std::env::var("PATH").unwrap_or_default()
    );
    std::env::split_paths(&path)
        .chain(std::env::var_os(MORE_PROGRAMS).map(PathBuf::from))
        .chain(MORE_PROGRAMS_HERE.get().cloned())
        .map(|directory| directory.join(name))
        .find(|path| path.exists())
}

/// Waits until `look` gives something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    let mut pause = Duration::from_millis(2);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(
            Instant::now() < deadline,
            "waited {TIMEOUT:?} in vain for {what}"
        );
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

/// Waits until `look` gives true.
#[track_caller]
pub fn wait_until(what: &str, mut look: impl FnMut() -> bool) {
    wait_for(what, || look().then_some(()));
}

/// Waits until `look` gives `expected`, and shows what it gave instead if it never does.
#[track_caller]
#[allow(
    clippy::needless_pass_by_value,
    reason = "literals read better without an ampersand"
)]
pub fn wait_eq<T: PartialEq<U> + Debug, U: Debug>(mut look: impl FnMut() -> T, expected: U) {
    let deadline = Instant::now() + TIMEOUT;
    let last = wait_for("a value", || {
        Some(look()).filter(|found| *found == expected || Instant::now() >= deadline)
    });
    assert_eq!(last, expected, "after {TIMEOUT:?}");
}
