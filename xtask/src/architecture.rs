//! The processors that felis is packaged for.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    install::{self, Package},
    shell::{self, Run, cargo},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::Amd64
    };

    /// Its name to Debian and in an OCI image.
    pub fn debian(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// Its name to compilers, RPM and QEMU.
    pub fn gnu(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.gnu())
    }

    /// The name of one of its binary utilities, such as `strip`.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.gnu())
    }

    /// The folder of its libraries, from the root.
    pub fn libraries(self) -> String {
        format!("lib/{}-linux-gnu", self.gnu())
    }

    /// Its dynamic loader, from the root.
    pub fn loader(self) -> &'static str {
        match self {
            Self::Amd64 => "lib64/ld-linux-x86-64.so.2",
            Self::Arm64 => "lib/ld-linux-aarch64.so.1",
        }
    }

    /// Builds the daemon for release, and returns its path.
    pub fn build(self) -> Result<PathBuf> {
        if self == Self::HOST {
            return shell::build(true);
        }
        install::packages(&[match self {
            Self::Amd64 => Package::new("crossbuild-essential-amd64", "x86_64-linux-gnu-g++"),
            Self::Arm64 => Package::new("crossbuild-essential-arm64", "aarch64-linux-gnu-g++"),
        }])?;
        let target = self.rust_target();
        Command::new("rustup")
            .args(["--quiet", "target", "add", &target])
            .run()?;
        cargo()
            .args(["build", "--locked", "--release", "--target", &target])
            .arg(format!(
                "--config=target.{target}.linker='{}'",
                self.tool("gcc")
            ))
            .run()?;
        Ok(shell::target().join(target).join("release/felis"))
    }
}
