//! The packet filter, from userspace.
//!
//! Loading it gives one handle for each job: the `Program` attaches, the `Gate` opens and closes prefixes, the
//! `Stager` builds the next table aside, and the `Meter` reads the counters.

mod attach;
mod gate;
mod layout;
mod levels;
mod meter;
mod pin;
mod root;
mod stage;
mod sys;
mod table;

use std::{collections::BTreeSet, os::fd::AsFd, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData},
    programs::Xdp,
    util::KernelVersion,
};
use aya_log::EbpfLogger;
pub use felis_ebpf::maps::Counters;
use felis_ebpf::maps::SLOTS;
use ipnet::IpNet;

pub use self::{
    attach::{Attachment, Program},
    gate::Gate,
    layout::{FilterPrefix, HostAddresses},
    meter::{Meter, TrafficReading},
    pin::Pins,
    stage::{Staged, Stager},
};
use self::{
    layout::Layout,
    root::{BankId, SharedRoot},
    stage::StagerMaps,
};

/// Built from `felis-ebpf` by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../bpf/felis.o");

pub struct Options {
    pub max_prefixes: usize,
    pub exempt: BTreeSet<IpNet>,
    /// Whether the program logs. Off, the verifier deletes the code.
    pub debug: bool,
    /// Whether the program can take frames of several buffers.
    pub multi_buffer: bool,
}

impl Options {
    pub fn kernel_has_multi_buffer() -> bool {
        KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(5, 18, 0))
    }
}

/// The maps' sizes, which are fixed when they are made.
#[derive(Clone, Copy)]
struct Sizes {
    prefixes: usize,
    /// During a reload the old prefixes and the new all have a slot.
    slots: u32,
    /// The positions in each of a family's two banks.
    bank: u32,
}

impl Sizes {
    /// Room for the host's own addresses inside VIP prefixes, beyond what rounding up leaves.
    const HOLES: usize = 512;

    fn new(options: &Options) -> Result<Self> {
        let prefixes = options.max_prefixes;
        ensure!(
            2 * prefixes <= SLOTS as usize,
            "the filter cannot hold {prefixes} prefixes"
        );
        let bank = table::most_positions(prefixes + options.exempt.len() + Self::HOLES);
        Ok(Self {
            prefixes,
            slots: (2 * prefixes).try_into()?,
            bank: bank.try_into()?,
        })
    }
}

pub struct Filter {
    pub program: Arc<Program>,
    pub gate: Gate,
    pub stager: Stager,
    pub meter: Arc<Meter>,
    /// The program's debug lines, if it has any.
    pub log: Option<EbpfLogger<&'static dyn log::Log>>,
    /// The maps for bpftool.
    shown: [Map; 2],
}

impl Filter {
    /// Loads the program with an empty table.
    pub fn load(options: Options) -> Result<Self> {
        let sizes = Sizes::new(&options)?;
        let level = if options.debug {
            aya_log::Level::Debug as u8
        } else {
            0
        };
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global(aya_log::LEVEL, &level, true)
            .map_max_entries("felis_ipv4", 2 * sizes.bank)
            .map_max_entries("felis_ipv6", 2 * sizes.bank)
            .map_max_entries("felis_counters", sizes.slots)
            .map_max_entries("felis_vips", sizes.slots)
            .load(OBJECT)
            .map_err(|error| explain("create the BPF maps", &error.into()))?;
        let log = options
            .debug
            .then(|| EbpfLogger::init(&mut ebpf))
            .transpose()?;

        let name = if options.multi_buffer {
            "felis_filter"
        } else {
            "felis_linear"
        };
        let program: &mut Xdp = ebpf
            .program_mut(name)
            .context("the object lacks its program")?
            .try_into()?;
        program
            .load()
            .map_err(|error| explain("load the XDP program", &error.into()))?;
        let program = Arc::new(Program(program.fd()?.as_fd().try_clone_to_owned()?));

        let map = |name| duplicate(&ebpf, name).and_then(|data| Ok(Map::from_map_data(data)?));
        let root = SharedRoot::map(&duplicate(&ebpf, "felis_root")?)
            .context("cannot map the filter's root")?;
        let mut gate = Gate::new(root, map("felis_vips")?.try_into()?, sizes.slots);
        let meter = Arc::new(Meter::new(duplicate(&ebpf, "felis_counters")?));
        let maps = StagerMaps {
            ipv4: duplicate(&ebpf, "felis_ipv4")?,
            ipv6: duplicate(&ebpf, "felis_ipv6")?,
            counters: map("felis_counters")?.try_into()?,
            labels: map("felis_vips")?.try_into()?,
            barrier: map("felis_barrier")?.try_into()?,
            token: map("felis_token")?.try_into()?,
        };
        let active = BankId::Lower;
        let layout = Arc::default();
        let mut stager = Stager {
            maps,
            meter: meter.clone(),
            sizes,
            exempt: options.exempt,
            active,
            layout,
        };
        // Maps of zeros are not an empty table: they give every address slot 0.
        let empty = stager.fill(Layout::default(), &[])?;
        gate.commit(&empty);
        stager.retire(&empty)?;
        Ok(Self {
            program,
            gate,
            stager,
            meter,
            log,
            shown: [map("felis_vips")?, map("felis_counters")?],
        })
    }

    pub fn pin(&self, pins: &Pins) -> Result<()> {
        pins.pin(&self.shown)
    }

    /// Stages, commits and retires in one go, for when nothing else is waiting.
    pub fn install(&mut self, wanted: &[FilterPrefix], own: &HostAddresses) -> Result<()> {
        let Some(staged) = self.stager.stage(wanted, own)? else {
            return Ok(());
        };
        self.gate.commit(&staged);
        self.gate.relabel(&staged.to_relabel());
        self.stager.retire(&staged)
    }
}

/// Another handle on a map, since several parts share some.
fn duplicate(ebpf: &Ebpf, name: &str) -> Result<MapData> {
    let Some(
        Map::Array(data) | Map::PerCpuArray(data) | Map::HashMap(data) | Map::ArrayOfMaps(data),
    ) = ebpf.map(name)
    else {
        return Err(anyhow!("the object lacks the map {name}"));
    };
    Ok(MapData::from_fd(data.fd().as_fd().try_clone_to_owned()?)?)
}

/// Names the feature that a kernel lacks, where its version tells.
fn explain(action: &str, error: &anyhow::Error) -> anyhow::Error {
    const NEEDS: [(u8, u8, &str); 4] = [
        (5, 3, "bounded loops"),
        (5, 6, "batched map operations"),
        (5, 8, "BPF ring buffers"),
        (5, 9, "XDP links"),
    ];
    let kernel = KernelVersion::current().ok();
    let lacking = NEEDS.iter().find(|(major, minor, _)| {
        kernel.is_some_and(|k| k < KernelVersion::new(*major, *minor, 0))
    });
    let errno = error
        .chain()
        .find_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error());
    let cause = match (lacking, errno) {
        (Some((major, minor, feature)), _) => {
            format!("this kernel lacks {feature}, which came in Linux {major}.{minor}")
        }
        (_, Some(libc::ENOSYS)) => {
            "this kernel has no bpf() system call (CONFIG_BPF_SYSCALL)".into()
        }
        (_, Some(libc::EPERM)) => {
            "not permitted; run felis as root or with CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON".into()
        }
        _ => format!("{error:#}"),
    };
    anyhow!("cannot {action}: {cause}. With xdp.enabled = false, felis runs without the filter")
}
