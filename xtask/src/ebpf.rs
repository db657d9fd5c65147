//! Builds the XDP object. It is committed, so that building the daemon needs no BPF tools.

use std::{
    env,
    fmt::Write as _,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::{
    install,
    shell::{Run, cargo, root, target, tools},
};

const OBJECT: &str = "felis-userspace/bpf/felis.o";
const STAMP: &str = "felis-userspace/bpf/felis.stamp";
const LINKER_VERSION: &str = "0.13.0";
const TARGET: &str = "bpfel-unknown-none";

const FLAGS: &[&str] = &[
    // Selects only the bindings of `pt_regs`, which XDP does not use: the object runs on any
    // little-endian machine.
    "--cfg=bpf_target_arch=\"x86_64\"",
    "-Cdebuginfo=2",
    "-Clink-arg=--btf",
    "-Ctarget-cpu=v3",
    // An IP header is not aligned, and would otherwise be read a byte at a time.
    "-Clink-arg=--cpu-features=+allows-misaligned-mem-access",
    "-Clink-arg=--disable-memory-builtins",
];

#[derive(clap::Args)]
pub struct Options {
    /// Change nothing: lint the program, rebuild it, and fail unless the committed object is that
    /// build
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let toolchain = Toolchain::prepare()?;
    let mut built = toolchain.build("felis-xdp")?;
    mark_characters(&mut built)?;
    if !options.check {
        fs::write(root().join(OBJECT), &built)?;
        fs::write(
            root().join(STAMP),
            format!("{}compiler {}\n", digests()?, toolchain.version),
        )?;
        eprintln!("Wrote {OBJECT} ({} bytes) and its stamp", built.len());
        return Ok(());
    }

    toolchain.cargo("check").run()?;
    toolchain
        .cargo("clippy")
        .args(["--", "--deny", "warnings"])
        .run()?;
    ensure_fresh()?;

    let stamp = fs::read_to_string(root().join(STAMP))?;
    ensure!(
        built == fs::read(root().join(OBJECT))?,
        "{OBJECT} is not what {} builds from the sources: run `cargo xtask ebpf`. Its stamp:\n\
         {stamp}",
        toolchain.version
    );
    eprintln!("{OBJECT} is the build of its sources");
    Ok(())
}

/// Changes the BTF of `i8` from a signed integer to a character, which is what
/// `felis_ebpf::maps::Char` stands for.
fn mark_characters(object: &mut [u8]) -> Result<()> {
    /// `BTF_KIND_INT`, one byte, and `BTF_INT_SIGNED` with eight bits.
    const SIGNED_BYTE: [u8; 12] = [0, 0, 0, 1, 1, 0, 0, 0, 8, 0, 0, 1];
    const BTF_INT_CHAR: u8 = 2;
    let found: Vec<_> = (0..object.len())
        .filter(|at| object[*at..].starts_with(&SIGNED_BYTE))
        .collect();
    ensure!(
        found.len() == 1,
        "expected one `i8` in the object's BTF, and found {}",
        found.len()
    );
    object[found[0] + SIGNED_BYTE.len() - 1] = BTF_INT_CHAR;
    Ok(())
}

/// Builds the programs that the benchmark sets beside felis, and returns the object's path.
pub fn build_rivals() -> Result<PathBuf> {
    let path = target().join("ebpf/rivals.o");
    fs::write(&path, Toolchain::prepare()?.build("felis-rivals")?)?;
    Ok(path)
}

/// Fails if the object or its sources have changed since the stamp was made.
fn ensure_fresh() -> Result<()> {
    let stamp = fs::read_to_string(root().join(STAMP))?;
    ensure!(
        stamp.starts_with(&digests()?),
        "{OBJECT} is stale: run `cargo xtask ebpf` and commit the result"
    );
    Ok(())
}

fn digests() -> Result<String> {
    let directory = root().join("felis-ebpf");
    let mut files = Vec::new();
    for folder in ["src", "src/program"] {
        for entry in fs::read_dir(directory.join(folder))? {
            files.push(entry?.path());
        }
    }
    files.retain(|path| path.is_file());
    files.push(directory.join("Cargo.toml"));
    files.sort();

    let mut sources = Sha256::new_with_prefix(FLAGS.concat());
    for file in files {
        sources.update(fs::read(file)?);
    }
    let lock = fs::read_to_string(root().join("Cargo.lock"))?;
    for package in lock.split("[[package]]\n") {
        if ["aya-ebpf", "siphasher"]
            .iter()
            .any(|name| package.starts_with(&format!("name = \"{name}")))
        {
            for line in package.lines().take(2) {
                sources.update(line);
            }
        }
    }

    let mut text = format!("sources sha256:{:x}\n", sources.finalize());
    writeln!(
        text,
        "object sha256:{:x}",
        Sha256::digest(fs::read(root().join(OBJECT))?)
    )?;
    Ok(text)
}

struct Toolchain {
    sysroot: PathBuf,
    host: String,
    version: String,
}

impl Toolchain {
    /// Adds `core`'s source and bpf-linker to the Rust at hand.
    fn prepare() -> Result<Self> {
        let about = Command::new("rustc").arg("-vV").read()?;
        let field = |name: &str| {
            about
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .context("odd `rustc -vV`")
        };
        let sysroot = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).read()?);
        if !sysroot.join("lib/rustlib/src/rust/library/core").exists() {
            eprintln!("Installing rust-src");
            Command::new("rustup")
                .args(["component", "add", "rust-src"])
                .run()?;
        }

        let llvm = field("LLVM version: ")?
            .split('.')
            .next()
            .unwrap_or_default();
        if let Some(mut install) = install::cargo_install("bpf-linker", LINKER_VERSION) {
            install.args([
                "--no-default-features",
                "--features",
                &format!("llvm-{llvm}"),
            ]);
            install.env("LLVM_PREFIX", borrow_llvm(&sysroot)?).run()?;
        }

        let version = format!("rustc {}, bpf-linker {LINKER_VERSION}", field("release: ")?);
        Ok(Self {
            sysroot,
            host: field("host: ")?.to_owned(),
            version,
        })
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let home = || PathBuf::from(env::var_os("HOME").unwrap_or_default()).join(".cargo");
        let registry = env::var_os("CARGO_HOME")
            .map_or_else(home, PathBuf::from)
            .join("registry/src");
        // BTF holds source paths, which must not depend on the machine.
        let indexes = fs::read_dir(registry)
            .into_iter()
            .flatten()
            .flatten()
            .map(|index| (index.path(), "crates"));
        let paths = indexes.chain([
            (self.sysroot.join("lib/rustlib/src/rust"), "rust"),
            (root().to_owned(), "felis"),
        ]);
        let remaps = paths.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
        let flags: Vec<_> = FLAGS
            .iter()
            .map(ToString::to_string)
            .chain(remaps)
            .collect();

        let mut command = cargo();
        command
            .args([
                subcommand,
                "--quiet",
                "--package",
                "felis-ebpf",
                "--features",
                "program",
                "--bins",
            ])
            .args([
                "--profile",
                "ebpf",
                "--target",
                TARGET,
                "-Z",
                "build-std=core",
                "--target-dir",
            ])
            .arg(target().join("ebpf"))
            // Lets stable Rust build `core` for a target that it does not ship.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("LD_LIBRARY_PATH", self.sysroot.join("lib"));
        command
    }

    /// Returns a binary's object with its BTF and without its DWARF.
    fn build(&self, binary: &str) -> Result<Vec<u8>> {
        self.cargo("build").run()?;
        let linked = target().join(format!("ebpf/{TARGET}/ebpf/{binary}"));
        let stripped = linked.with_extension("o");
        Command::new(
            self.sysroot
                .join(format!("lib/rustlib/{}/bin/rust-objcopy", self.host)),
        )
        .env("LD_LIBRARY_PATH", self.sysroot.join("lib"))
        .arg("--strip-debug")
        .args([&linked, &stripped])
        .run()?;
        Ok(fs::read(stripped)?)
    }
}

/// Presents the compiler's own LLVM as an installation, so that bpf-linker needs no other.
fn borrow_llvm(sysroot: &Path) -> Result<PathBuf> {
    let mut libraries = fs::read_dir(sysroot.join("lib"))?.flatten();
    let library = libraries.find(|entry| {
        entry
            .file_name()
            .to_string_lossy()
            .starts_with("libLLVM.so.")
    });
    let prefix = tools().join("llvm");
    fs::remove_dir_all(&prefix).ok();
    fs::create_dir_all(prefix.join("lib"))?;
    let library =
        library.context("this Rust has no libLLVM of its own; install Rust with rustup")?;
    std::os::unix::fs::symlink(library.path(), prefix.join("lib/libLLVM.so"))?;
    Ok(prefix)
}

#[test]
fn the_committed_object_is_fresh() {
    ensure_fresh().unwrap();
}
