mod ebpf;
mod install;
mod shell;
#[derive(clap::Parser)]
enum Task {
    Ebpf(ebpf::Options),
}
fn main() -> anyhow::Result<()> {
    let Task::Ebpf(o) = <Task as clap::Parser>::parse();
    ebpf::run(&o)
}
