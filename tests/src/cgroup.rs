//! Control groups for a kubelet.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
};

use crate::{Host, Process, wait_for, wait_until};

const ROOT: &str = "/sys/fs/cgroup";

/// A new group in each hierarchy. They are removed when this is dropped.
pub struct Cgroups {
    pub groups: Vec<PathBuf>,
    /// With cgroup v2, the process for whose sake systemd keeps the group.
    scope: Option<Process>,
}

impl Cgroups {
    pub fn create(host: &Host) -> Self {
        if Path::new(ROOT).join("cgroup.controllers").exists() {
            Self::from_systemd(host)
        } else {
            Self::beneath_our_own()
        }
    }

    /// With cgroup v2, a group that has processes cannot pass its controllers on. So this is not
    /// beneath ours, and has a child, `init`, for its own processes.
    fn from_systemd(host: &Host) -> Self {
        // The lab's own /run hides systemd.
        let line =
            "nsenter --target 1 --mount systemd-run --scope --property=Delegate=yes sleep 1h";
        let scope = host.start("scope", line);
        let read = |file| fs::read_to_string(format!("/proc/{}/{file}", scope.id())).ok();
        let group = wait_for("a scope from systemd", || {
            let (name, line) = read("comm").zip(read("cgroup"))?;
            let path = line.trim().strip_prefix("0::")?;
            (name == "sleep\n").then(|| PathBuf::from(format!("{ROOT}{path}")))
        });
        fs::create_dir(group.join("init"))
            .and_then(|()| fs::write(group.join("init/cgroup.procs"), scope.id().to_string()))
            .expect("a delegated group");
        Self {
            groups: vec![group],
            scope: Some(scope),
        }
    }

    fn beneath_our_own() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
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
        Self {
            groups: own.lines().filter_map(create).collect(),
            scope: None,
        }
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        if self.scope.is_none() {
            for group in &self.groups {
                wait_until("a cgroup to empty", || remove(group));
            }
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
