//! `cargo xtask cards`: felis on real drivers. A machine in QEMU is the third node of a site.

mod card;
mod machine;
mod trial;

use anyhow::Result;
use clap::{Args, ValueEnum};

use self::{card::Card, machine::Machine};
use crate::{
    architecture::Architecture,
    debian::Release,
    install::{self, Package},
    shell,
};

#[derive(Args)]
pub struct Options {
    /// Try only this card
    #[arg(long)]
    card: Option<Card>,
    /// Try only this kernel
    #[arg(long)]
    kernel: Option<Kernel>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kernel {
    #[value(name = "6.1")]
    Bookworm,
    #[value(name = "6.12")]
    Trixie,
    /// 6.1 for arm64
    Arm64,
}

impl Kernel {
    fn release(self) -> Release {
        let (suite, architecture) = match self {
            Self::Bookworm => ("bookworm", Architecture::Amd64),
            Self::Trixie => ("trixie", Architecture::Amd64),
            Self::Arm64 => ("bookworm", Architecture::Arm64),
        };
        Release {
            suite,
            architecture,
        }
    }

    fn cards(self) -> &'static [Card] {
        if self == Self::Arm64 {
            &[Card::Igb]
        } else {
            Card::value_variants()
        }
    }
}

/// All the choices, or the one that was asked for.
fn chosen<T: Copy + PartialEq>(all: &[T], only: Option<T>) -> Vec<T> {
    all.iter()
        .copied()
        .filter(|each| only.is_none_or(|only| only == *each))
        .collect()
}

pub fn run(options: &Options) -> Result<()> {
    let kernels = chosen(Kernel::value_variants(), options.kernel);
    let files = shell::prepare_then_be_root(|| {
        let tools = [
            Package::new("cpio", "cpio"),
            Package::new("kmod", "/sbin/depmod"),
        ];
        install::packages(&[install::LAB, &tools].concat())?;
        for release in kernels.iter().map(|kernel| kernel.release()) {
            Machine::build(release, &release.architecture.build()?, &trial::files())?;
        }
        Ok(vec![Architecture::HOST.build()?, Machine::fetch_qemu()?])
    })?;

    let mut passed = Vec::new();
    for kernel in kernels {
        let machine = Machine::of(kernel.release());
        for card in chosen(kernel.cards(), options.card) {
            for mtu in [1500, 9000] {
                passed.push(trial::run(&files[0], &files[1], &machine, card, mtu)?);
            }
        }
    }
    anyhow::ensure!(!passed.is_empty(), "that card is not tried on that kernel");
    println!("\nPassed:\n{}", passed.join("\n"));
    Ok(())
}
