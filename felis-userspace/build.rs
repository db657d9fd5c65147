//! Records the commit that the binary is built from. A build outside git may give it as
//! `FELIS_COMMIT`.

use std::{env, fs, process::Command};

fn main() {
    println!("cargo::rerun-if-env-changed=FELIS_COMMIT");
    let commit = env::var("FELIS_COMMIT").ok().or_else(|| {
        // The log of HEAD grows with every commit and checkout.
        let log = git(&["rev-parse", "--git-path", "logs/HEAD"])
            .filter(|path| fs::exists(path).unwrap_or(false));
        if let Some(path) = log {
            println!("cargo::rerun-if-changed={path}");
        }
        git(&["rev-parse", "--short=12", "HEAD"])
    });
    println!(
        "cargo::rustc-env=FELIS_COMMIT={}",
        commit.as_deref().unwrap_or("unknown")
    );
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git")
        .args(arguments)
        .output()
        .ok()
        .filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}
