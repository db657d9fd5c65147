//! Plants bugs in a copy of the real code, to show that the simulation would catch them.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, cargo, root, target};

/// Says which bug is switched on, so that one build serves them all.
const SWITCH: &str = "FELIS_PLANTED_BUG";

struct Bug {
    name: &'static str,
    /// Under `felis-userspace/src`.
    file: &'static str,
    /// Text that occurs once in the file, and what to put before it. In that, `PLANTED` is whether
    /// the bug is on.
    before: &'static str,
    insert: &'static str,
    /// What the simulation must say.
    complaint: &'static str,
}

const BUGS: &[Bug] = &[
    Bug {
        name: "a pass counts twice",
        file: "engine/health.rs",
        before: "if self.passes >= check.rise {",
        insert: "self.passes += u32::from(PLANTED);",
        complaint: "has not earned",
    },
    Bug {
        name: "an unmade probe counts as a failure",
        file: "engine/health.rs",
        before: "Outcome::Unmade => {}",
        insert: "Outcome::Unmade if PLANTED => self.count(Outcome::Fail, check),",
        complaint: "has not earned",
    },
    Bug {
        name: "the filter closes before the withdrawal",
        file: "engine/actuators.rs",
        before: "actuators.set_routes(self.routes);",
        insert: "if PLANTED { for p in &self.closing { actuators.set_dropping(*p, true) } }",
        complaint: "is dropped while it is announced",
    },
    Bug {
        name: "a closing overtakes an opening",
        file: "engine/actuators.rs",
        before: "if !batch.closing.is_empty() {",
        insert: "if PLANTED {} else",
        complaint: "is dropped while it is announced",
    },
    Bug {
        name: "the table is switched before the withdrawals",
        file: "reconcile/steps.rs",
        before: "steps.push(Step::SwitchTable);",
        insert: "if PLANTED { steps.insert(0, Step::SwitchTable) }",
        complaint: "left the filter before its route",
    },
    Bug {
        name: "VIPs are put before the table is switched",
        file: "reconcile/steps.rs",
        before: "steps.push(Step::AddAddresses);",
        insert: "if PLANTED { steps.pop(); }",
        complaint: "before the filter knows it",
    },
    Bug {
        name: "checks start before their addresses are there",
        file: "reconcile/steps.rs",
        before: "steps.extend(in_batches(self.puts(",
        insert: "if PLANTED { steps.pop(); }",
        complaint: "before it has been added",
    },
    Bug {
        name: "a rename is a removal and an addition",
        file: "reconcile/plan.rs",
        before: "None => plan.added.push(vip.clone()),",
        insert: "Some(old) if PLANTED && old.name != vip.name => { \
                 going.insert(old.prefixes.to_set(), old); plan.added.push(vip.clone()) }",
        complaint: "from a VIP that keeps it",
    },
    Bug {
        name: "a rename escapes its drain",
        file: "engine/machine.rs",
        before: "self.conditions.drains.rename(from, to);",
        insert: "if PLANTED { self.conditions.drains.set(Some(from), None) }",
        complaint: "has not earned",
    },
    Bug {
        name: "a reload overrules the watcher of a file",
        file: "engine/machine.rs",
        before: "!self.claims.is_held(&claim)",
        insert: "(PLANTED && { self.conditions.priority_files.insert(path.clone()); false } || \
                 true) &&",
        complaint: "has not earned",
    },
    Bug {
        name: "a change sends the routes beside it again",
        file: "routing/bgp/adj_rib_out.rs",
        before: "let starts_afresh =",
        insert: "if PLANTED { sent.stale = PerFamily::from_fn(|_| true) }",
        complaint: "an UPDATE changed nothing",
    },
    Bug {
        name: "withdrawals are lost",
        file: "routing/bgp/adj_rib_out.rs",
        before: "(Some(_), None) =>",
        insert: "(_, None) if PLANTED => {}",
        complaint: "does not hold what the engine wants",
    },
    Bug {
        name: "a successor forgets the shadows",
        file: "engine/saved.rs",
        before: "let routed: Vec<bool> =",
        insert: "if PLANTED { status.shadow = None }",
        complaint: "the successor runs other checks",
    },
    Bug {
        name: "a successor forgets what a router was sent",
        file: "routing/bgp/saved.rs",
        before: "if before.additions != session.neighbor.additions {",
        insert: "if PLANTED { routes.resend(Family::Ipv4) }",
        complaint: "an UPDATE changed nothing",
    },
    Bug {
        name: "a hold never grows",
        file: "engine/hold.rs",
        before: "self.until = Some(now + self.length);",
        insert: "if PLANTED { self.length = rule.initial }",
        complaint: "has not earned",
    },
    Bug {
        name: "a covering prefix is counted before its VIPs",
        file: "engine/quorum.rs",
        before: "order.reverse();",
        insert: "if PLANTED { order.reverse() }",
        // Its shadow never gets a verdict.
        complaint: "checks should run",
    },
    Bug {
        name: "a shared check stops with its first user",
        file: "engine/roster.rs",
        before: "shared.users.remove(vip);",
        insert: "if PLANTED { shared.users.clear() }",
        complaint: "checks should run",
    },
    Bug {
        name: "a successor forgets the commands that wait",
        file: "engine/saved_policy.rs",
        before: "queue.enqueue(job.restore());",
        insert: "if PLANTED { continue }",
        complaint: "the commands that run",
    },
];

pub fn run() -> Result<()> {
    let copy = target().join("planted");
    copy_workspace(&copy)?;
    for bug in BUGS {
        bug.plant(&copy)?;
    }
    let simulation = build_simulation(&copy)?;

    for Bug {
        name, complaint, ..
    } in BUGS
    {
        // A shorter history might fail in another way.
        let output = Command::new(&simulation)
            .env(SWITCH, name)
            .env("PROPTEST_MAX_SHRINK_ITERS", "0")
            .output()?;
        let output = String::from_utf8_lossy(&output.stdout);
        let failure = output
            .lines()
            .find(|line| line.starts_with("seed "))
            .with_context(|| format!("the simulation did not notice that {name}"))?;
        let failure = failure.split("; minimal").next().unwrap_or(failure);
        ensure!(
            failure.contains(complaint),
            "when {name}, the simulation says: {failure}"
        );
        eprintln!("caught: {name} ({failure})");
    }
    Ok(())
}

impl Bug {
    fn plant(&self, workspace: &Path) -> Result<()> {
        let Self {
            name, file, before, ..
        } = self;
        let path = workspace.join("felis-userspace/src").join(file);
        let source = fs::read_to_string(&path)?;
        ensure!(
            source.matches(before).count() == 1,
            "to plant \"{name}\", `{before}` must occur once in {file}"
        );

        let is_on = format!("std::env::var({SWITCH:?}).is_ok_and(|bug| bug == {name:?})");
        let insert = self.insert.replace("PLANTED", &is_on);
        Ok(fs::write(
            path,
            source.replace(before, &format!("{insert} {before}")),
        )?)
    }
}

/// The copy shares the target directory, so that no dependency is built again. It has a version of
/// its own and no binary, so that nothing of it can be taken for the real build.
fn copy_workspace(copy: &Path) -> Result<()> {
    fs::remove_dir_all(copy).ok();
    fs::create_dir_all(copy)?;
    let parts = [
        "Cargo.toml",
        "Cargo.lock",
        "felis-ebpf",
        "felis-userspace",
        "tests",
        "xtask",
    ];
    Command::new("cp")
        .arg("-r")
        .args(parts)
        .arg(copy)
        .current_dir(root())
        .run()?;

    let replace = |file: &str, old: &str, new: &str| {
        let text = fs::read_to_string(copy.join(file))?;
        ensure!(text.contains(old), "{file} lacks `{old}`");
        Ok(fs::write(copy.join(file), text.replacen(old, new, 1))?)
    };
    let version = concat!("version = \"", env!("CARGO_PKG_VERSION"));
    replace("Cargo.toml", version, &format!("{version}-planted"))?;
    replace("felis-userspace/Cargo.toml", "[[bin]]", "[[example]]")?;
    replace(
        "felis-userspace/Cargo.toml",
        "[package]",
        "[package]\nautobins = false",
    )
}

fn build_simulation(copy: &Path) -> Result<PathBuf> {
    let messages = cargo()
        .args([
            "test",
            "--offline",
            "--workspace",
            "--test",
            "simulation",
            "--no-run",
        ])
        .args(["--message-format=json-render-diagnostics", "--target-dir"])
        .arg(target())
        .current_dir(copy)
        .read()?;

    let messages = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut built = messages.filter(|message| message["target"]["name"] == "simulation");
    built
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no simulation")
}
