//! Control groups for a kubelet, beneath this process's own.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
};

use crate::wait_until;

const ROOT: &str = "/sys/fs/cgroup";

/// A new group in each hierarchy of cgroup v1. They are removed when this is dropped.
pub struct Cgroups(pub Vec<PathBuf>);

impl Cgroups {
    /// `None` with cgroup v2, where only systemd can give a group its controllers.
    pub fn create() -> Option<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        if Path::new(ROOT).join("cgroup.controllers").exists() {
            return None;
        }
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("felis-lab-{}-{number}", std::process::id());
        let own = fs::read_to_string("/proc/self/cgroup").expect("this process's groups");
        let create = |line: &str| {
            let (hierarchy, path) = line.split_once(':')?.1.split_once(':')?;
            let hierarchy = match hierarchy.trim_start_matches("name=") {
                "" => "unified",
                named => named,
            };
            let parent = PathBuf::from(format!("{ROOT}/{hierarchy}{path}"));
            let group = parent.join(&name);
            fs::create_dir(&group).ok()?;
            if hierarchy == "cpuset" {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    let all = fs::read(parent.join(file)).expect("a cpuset");
                    fs::write(group.join(file), all).expect("a cpuset");
                }
            }
            Some(group)
        };
        Some(Self(own.lines().filter_map(create).collect()))
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for group in &self.0 {
            wait_until("a cgroup to empty", || remove(group));
        }
    }
}

fn remove(group: &Path) -> bool {
    for entry in fs::read_dir(group).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            remove(&entry.path());
        }
    }
    fs::remove_dir(group).is_ok()
}
