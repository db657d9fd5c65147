//! Loading the program and its maps.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Map, MapData, MapType},
    programs::{ProgramType, SchedClassifier, Xdp},
    sys::{is_map_supported, is_program_supported},
};
use felis_ebpf::{counters::Group, site::NODES};
use ipnet::IpNet;

use super::{
    attach::Program,
    barrier::RcuBarrier,
    block_counters::BlockCounters,
    block_writer::BlockTableWriter,
    counters::{self, CounterMaps},
    debug_log::DebugLog,
    gap_guard::GapGuard,
    gate::Gate,
    inherit::CounterImporter,
    layout::{ClosedSlots, FilterPrefix, HostAddresses},
    meter::Meter,
    on_demand::OnDemand,
    pins,
    relay::{Relay, RelayOptions},
    relay_maps::OuterMaps,
    root::{self, SharedRoot, SharedWords},
    source_pages::SourcePages,
    stage::{Sizes, Stager, StagerMaps},
    tap::Tap,
    vip_filters::VipFilters,
};
use crate::{config::limits, host::privileges};

/// Built from `felis-ebpf` by `cargo xtask ebpf`.
static OBJECT: &[u8] = include_bytes!("../../../bpf/felis.o");

pub struct Options {
    pub max_prefixes: usize,
    pub exempt: BTreeSet<IpNet>,
    /// Whether the program logs. Off, the verifier deletes the code.
    pub debug: bool,
    /// Whether to try first the program that can take frames of several buffers.
    pub multi_buffer: bool,
    /// Whether the filter takes the place of another filter, and needs a `CounterImporter`.
    pub is_successor: bool,
    /// The relay's settings. `None` loads a program that has no relay.
    pub relay: Option<RelayOptions>,
}

impl Options {
    /// Leaves a filter that starts with this many prefixes room to grow.
    pub fn default_max_prefixes(prefixes: usize, for_services: usize) -> usize {
        (2 * prefixes + for_services).clamp(1024, limits::PREFIXES)
    }
}

/// The program and its maps, which last for as long as something holds them.
pub struct KernelObjects {
    pub program: Arc<Program>,
    maps: BTreeMap<String, MapData>,
}

impl KernelObjects {
    fn of(ebpf: &Ebpf, program: Program) -> Result<Self> {
        let mut maps = BTreeMap::new();
        for (name, map) in ebpf.maps() {
            if let Map::Array(data)
            | Map::PerCpuArray(data)
            | Map::HashMap(data)
            | Map::ArrayOfMaps(data) = map
            {
                maps.insert(name.to_owned(), duplicate(data)?);
            }
        }
        Ok(Self {
            program: Arc::new(program),
            maps,
        })
    }

    /// Pins the maps that are for bpftool.
    pub fn pin(&self, directory: &Path) -> Result<()> {
        pins::pin(directory, |name| self.map(&format!("felis_{name}")))
    }

    /// Another handle on a map, since several parts share some.
    fn map_data(&self, name: &str) -> Result<MapData> {
        duplicate(
            self.maps
                .get(name)
                .with_context(|| format!("the object lacks the map {name}"))?,
        )
    }

    fn map(&self, name: &str) -> Result<Map> {
        Ok(Map::from_map_data(self.map_data(name)?)?)
    }

    fn on_demand(&self, name: &str) -> Result<OnDemand> {
        Ok(OnDemand::new(self.map(name)?.try_into()?))
    }

    fn barrier(&self) -> Result<RcuBarrier> {
        Ok(RcuBarrier {
            directory: self.map("felis_barrier")?.try_into()?,
            token: self.map("felis_token")?.try_into()?,
        })
    }

    /// Two of the tables of sources, of which one is filled while the other is in use.
    fn source_tables(&self, [lower, upper]: [u32; 2]) -> Result<[SourcePages; 2]> {
        let table = |number| -> Result<_> {
            Ok(SourcePages::new(
                self.map("felis_sources")?.try_into()?,
                number,
            ))
        };
        Ok([table(lower)?, table(upper)?])
    }

    fn meter(&self, has_relay: bool, closed: ClosedSlots, root: &MapData) -> Result<Meter> {
        let mut maps = CounterMaps::default();
        for &group in Group::ALL {
            if has_relay || group != Group::Relayed {
                maps.add_group(group, self.map(counters::map_name(group))?)?;
            }
        }
        let blocked = BlockCounters::new(self.map("felis_blocked")?.try_into()?);
        Ok(Meter::new(maps, blocked, closed, SharedWords::map(root)?))
    }

    fn stager_maps(&self) -> Result<StagerMaps> {
        Ok(StagerMaps {
            ipv4: self.map_data("felis_ipv4")?,
            ipv6: self.map_data("felis_ipv6")?,

            vip_filters: VipFilters::new(
                self.on_demand("felis_filters")?,
                self.on_demand("felis_debts")?,
                self.source_tables([0, 1])?,
            ),
            labels: self.map("felis_vips")?.try_into()?,
            barrier: self.barrier()?,
        })
    }

    fn relay(&self, options: RelayOptions, root: &MapData) -> Result<Arc<Relay>> {
        let numbers = self.map("felis_nodes")?;
        let maps = OuterMaps {
            flows: self.map("felis_flows")?.try_into()?,
            searches: self.on_demand("felis_searches")?,
            oversize: self.on_demand("felis_oversize")?,
        };
        Ok(Arc::new(Relay::new(options, root, numbers, maps)?))
    }
}

/// The loaded filter, with one handle for each job.
pub struct Filter {
    pub objects: KernelObjects,
    pub gate: Gate,
    pub stager: Stager,
    pub block_writer: BlockTableWriter,
    pub meter: Arc<Meter>,
    pub tap: Arc<Tap>,
    pub importer: Option<CounterImporter>,
    /// Only a successor in a site has one.
    pub gap_guard: Option<GapGuard>,
    pub relay: Option<Arc<Relay>>,
    /// The program's debug lines, if it has any.
    pub log: Option<DebugLog>,
}

impl Filter {
    /// Loads the program with an empty table.
    pub fn load(options: Options) -> Result<Self> {
        let sizes = Sizes::new(options.max_prefixes, options.exempt.len())?;
        let root = root::create().map_err(|error| explain("create the BPF maps", &error))?;
        let (mut ebpf, objects) = load_best(&root::link(OBJECT, &root), &options, sizes)?;
        let log = match ebpf.take_map("felis_log") {
            Some(ring) if options.debug => Some(DebugLog(ring.try_into()?)),
            _ => None,
        };
        let relay = options
            .relay
            .map(|relay| objects.relay(relay, &root))
            .transpose()?;
        let (mut importer, mut gap_guard) = (None, None);
        if options.is_successor {
            let object = load_for_take_over(ebpf, relay.is_some())
                .map_err(|error| explain("load the XDP program", &error))?;
            gap_guard = relay.clone().map(|relay| GapGuard {
                object: object.clone(),
                relay,
            });
            importer = Some(CounterImporter {
                object,
                barrier: objects.barrier()?,
            });
        }

        let shared_root = SharedRoot::map(&root).context("cannot map the filter's root")?;
        let closed: ClosedSlots = (0..sizes.slots).map(|_| false.into()).collect();
        let mut gate = Gate::new(
            shared_root,
            objects.map("felis_vips")?.try_into()?,
            objects.map("felis_quic_ports")?.try_into()?,
            closed.clone(),
        );
        let meter = Arc::new(objects.meter(relay.is_some(), closed, &root)?);
        let block_writer = BlockTableWriter::new(
            SharedRoot::map(&root)?,
            objects.source_tables([2, 3])?,
            objects.barrier()?,
            meter.clone(),
        );
        let tap = Arc::new(Tap::new(
            root,
            objects.on_demand("felis_samples")?,
            meter.clone(),
        ));
        let maps = objects.stager_maps()?;
        let mut stager = Stager::new(maps, meter.clone(), relay.clone(), sizes, options.exempt);

        // Maps of zeros are not an empty table: they give every address slot 0.
        let empty = stager
            .stage_empty()
            .context("this kernel may lack batched map operations, which came in Linux 5.6")?;
        gate.commit(&empty);
        stager.retire(&empty)?;
        Ok(Self {
            objects,
            gate,
            stager,
            block_writer,
            meter,
            tap,
            importer,
            gap_guard,
            relay,
            log,
        })
    }

    /// Stages, commits and retires in one go, for tests and benchmarks.
    pub fn install(&mut self, prefixes: &[FilterPrefix], host: &HostAddresses) -> Result<()> {
        let Some(staged) = self.stager.stage(prefixes, host)? else {
            return Ok(());
        };
        self.gate.commit(&staged);
        self.gate.relabel(&staged.to_relabel());
        self.stager.retire(&staged)
    }
}

/// Loads the program for frames of several buffers or, if the kernel lacks those, the other. Trying
/// is the only way to know: vendors add features to kernels with old numbers.
fn load_best(object: &[u8], options: &Options, sizes: Sizes) -> Result<(Ebpf, KernelObjects)> {
    let mut multi_buffer = options.multi_buffer;
    loop {
        let mut ebpf = create_maps(object, options, sizes, multi_buffer)?;
        match load_programs(&mut ebpf, options.relay.is_some(), multi_buffer) {
            Ok(program) => {
                if multi_buffer != options.multi_buffer {
                    tracing::warn!(
                        "this kernel lacks multi-buffer XDP: with jumbo frames, \
                         only generic mode will do"
                    );
                }
                let objects = KernelObjects::of(&ebpf, program)?;
                return Ok((ebpf, objects));
            }
            Err(error) if multi_buffer && errno(&error) == Some(libc::EINVAL) => {
                multi_buffer = false;
            }
            Err(error) => return Err(explain("load the XDP program", &error)),
        }
    }
}

fn create_maps(object: &[u8], options: &Options, sizes: Sizes, multi_buffer: bool) -> Result<Ebpf> {
    let debug = u8::from(options.debug);
    let multi_buffer = u8::from(multi_buffer);
    let mut loader = EbpfLoader::new();
    loader
        .btf(None)
        // Without statistics, which would follow the reason for a refusal.
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global("FELIS_DEBUG", &debug, true)
        .override_global("FELIS_MULTI_BUFFER", &multi_buffer, true)
        .map_max_entries("felis_ipv4", 2 * sizes.bank)
        .map_max_entries("felis_ipv6", 2 * sizes.bank)
        .map_max_entries("felis_counters", sizes.slots)
        .map_max_entries("felis_vips", sizes.slots);
    if options.relay.is_some() {
        loader
            .map_max_entries("felis_relayed", sizes.slots)
            .map_max_entries("felis_nodes", NODES.try_into()?)
            .map_max_entries("felis_quic_ports", sizes.slots);
    }
    loader
        .load(object)
        .map_err(|error| explain("create the BPF maps", &error.into()))
}

fn load_one(ebpf: &mut Ebpf, name: &str) -> Result<OwnedFd> {
    let program: &mut Xdp = ebpf
        .program_mut(name)
        .context("the object lacks its program")?
        .try_into()?;
    program.load()?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

fn load_for_take_over(mut ebpf: Ebpf, has_relay: bool) -> Result<Arc<Mutex<Ebpf>>> {
    load_one(&mut ebpf, CounterImporter::PROGRAM)?;
    if has_relay {
        let guard = ebpf.program_mut(GapGuard::PROGRAM);
        <&mut SchedClassifier>::try_from(guard.context("the object lacks its program")?)?.load()?;
    }
    Ok(Arc::new(Mutex::new(ebpf)))
}

fn load_programs(ebpf: &mut Ebpf, has_relay: bool, multi_buffer: bool) -> Result<Program> {
    let (main, generic) = match (has_relay, multi_buffer) {
        (false, true) => ("felis_filter", None),
        (false, false) => ("felis_linear", None),
        // The relay trims frames, and generic XDP gets the length of one with fragments wrong on
        // some kernels from 6.9 on. A linear program is given none.
        (true, true) => ("felis_site", Some("felis_site_linear")),
        (true, false) => ("felis_site_linear", None),
    };
    Ok(Program {
        main: load_one(ebpf, main)?,
        loaded: Instant::now(),
        generic: generic.map(|name| load_one(ebpf, name)).transpose()?,
    })
}

fn duplicate(map: &MapData) -> Result<MapData> {
    Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
}

fn errno(error: &anyhow::Error) -> Option<i32> {
    error
        .chain()
        .find_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error())
}

/// Asks the kernel which feature it lacks.
fn explain(action: &str, error: &anyhow::Error) -> anyhow::Error {
    let cause = match errno(error) {
        Some(libc::EPERM) if !privileges::may_load_filter() => {
            "not permitted; run felis as root or with CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON".into()
        }
        Some(libc::EPERM | libc::ENOSYS) if privileges::has_seccomp_filter() => {
            "felis runs under a seccomp filter, which must allow bpf(); in the chart, that is \
             node.securityContext.seccompProfile"
                .into()
        }
        Some(libc::EPERM) => {
            "not permitted, although felis has the capabilities; a security module, the kernel's \
             lockdown or a user namespace may forbid it"
                .into()
        }
        Some(libc::ENOSYS) => "this kernel has no bpf() system call (CONFIG_BPF_SYSCALL)".into(),
        _ if matches!(is_program_supported(ProgramType::Xdp), Ok(false)) => {
            "this kernel lacks XDP".into()
        }
        _ if matches!(is_map_supported(MapType::RingBuf), Ok(false)) => {
            "this kernel lacks BPF ring buffers, which came in Linux 5.8".into()
        }
        // The verifier's reason comes last, after every instruction that led there.
        _ => {
            let report = format!("{error:#}");
            let lines: Vec<_> = report.lines().collect();
            match &lines[..] {
                [first, _, .., a, b, c, d] => [*first, "…", a, b, c, d].join("\n"),
                _ => report,
            }
        }
    };
    anyhow!("cannot {action}: {cause}. With xdp.enabled = false, felis runs without the filter")
}

#[test]
fn a_refusal_gives_the_verifiers_reason() {
    let options = Options {
        max_prefixes: 1,
        exempt: BTreeSet::new(),
        debug: false,
        multi_buffer: true,
        is_successor: false,
        relay: None,
    };
    let refusal = load_best(OBJECT, &options, Sizes::new(1, 0).unwrap())
        .err()
        .unwrap()
        .to_string();
    assert!(refusal.contains("invalid mem access"), "{refusal}");
    assert!(!refusal.contains("verification time"), "{refusal}");
}
