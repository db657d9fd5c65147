//! The project's chores. Each `Task` has a file of its own, and installs what it needs.

mod architecture;
mod bench;
mod cards;
mod debian;
mod demo;
mod ebpf;
mod fuzz;
mod guest;
mod image;
mod install;
mod kernels;
mod kube;
mod lint;
mod mutants;
mod oci;
mod package;
mod shell;
mod soak;
mod test;
mod upgrade;
mod vm;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show a failover in a lab of network namespaces or, with `-- ARGS`, run `felis ARGS` on this
    /// host
    Run(demo::Options),
    /// Run every test
    Test(test::Options),
    /// Run the tests that need Kubernetes' own binaries
    Kube(test::Options),
    /// Run the XDP program's tests on Debian's kernels, in QEMU
    Kernels,
    /// Run a node of a site on real drivers, on a bond and on arm64, in QEMU
    Cards(cards::Options),
    /// Put one bug at a time into a copy of the engine, and list those that no test catches
    Mutants(mutants::Options),
    /// Lint the shell scripts, and lint and type-check the page's script
    Lint(lint::Options),
    /// Rebuild the committed XDP object
    Ebpf(ebpf::Options),
    /// Upgrade a running site from the last release, node by node, and back
    Upgrade,
    /// Measure felis beside its peers
    Bench(bench::Options),
    /// Make the packages and an OCI image for amd64 and arm64, and a Helm chart, in target/package
    Package,
    /// Try the package on Debian 12's own kernel and systemd, in QEMU
    Vm,
    /// Run 1,000 VIPs under churn, and fail if memory, descriptors or tasks grow
    Soak(soak::Options),
    /// Run the fuzz targets
    Fuzz(fuzz::Options),
    /// Check the dependencies' licences and sources
    Deny,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Run(options) => demo::run(&options),
        Task::Test(options) => test::run(&options),
        Task::Kube(options) => kube::run(&options),
        Task::Kernels => kernels::run(),
        Task::Cards(options) => cards::run(&options),
        Task::Mutants(options) => mutants::run(&options),
        Task::Lint(options) => lint::run(&options),
        Task::Ebpf(options) => ebpf::run(&options),
        Task::Upgrade => upgrade::run(),
        Task::Bench(options) => bench::run(&options),
        Task::Package => package::run(),
        Task::Vm => vm::run(),
        Task::Soak(options) => soak::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Deny => package::deny(),
    }
}
