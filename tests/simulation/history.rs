//! What can happen.

use std::time::Duration;

use felis::{config::DropAfter, engine::Outcome};
use proptest::{bool::weighted, collection::vec, option, prelude::*};

use crate::file::{CheckSketch, File, NAMES, Sketch, Thresholds};

#[derive(Clone, Debug)]
pub enum Event {
    /// Results that the engine collects together.
    Results(Vec<ProbeEnd>),
    /// Finishes any reload that is under way, edits the file, and takes the first steps of
    /// reloading it.
    Reload {
        edits: Vec<FileEdit>,
        batch: usize,
        steps: usize,
    },
    /// The reload that is under way takes its next step.
    NextStep,
    /// Sets or lifts a lock. A `vip` of `None` is the whole node, and a `withdraw` of `None` lifts
    /// it.
    Drain {
        vip: Option<usize>,
        withdraw: Option<bool>,
    },
    /// The lower-priority file comes or goes.
    PriorityFile {
        exists: bool,
    },
    /// Whether the host lacks the default route of IPv4, and of IPv6.
    MissingDefaultRoutes([bool; 2]),
    /// The daemon looks for the lower-priority file.
    LookForPriorityFile,
    /// The nth of the `on_change` commands that run comes to its end.
    HookEnds(usize),
    /// The nth running check fails and recovers this many times.
    Flaps {
        nth: usize,
        times: usize,
    },
    Reset {
        router: usize,
    },
    /// The router takes this many bytes at a time; none is a stall.
    Throttle {
        router: usize,
        bytes: usize,
    },
    /// BFD's packets to and from the first router are lost, or no longer.
    Cut(bool),
    /// Finishes any reload that is under way, and has a successor carry on from the saved state.
    TakeOver,
    Wait {
        milliseconds: u64,
    },
}

/// A result for the nth running check or, if it is late, for the nth that has been stopped.
#[derive(Clone, Debug)]
pub struct ProbeEnd {
    pub nth: usize,
    pub outcome: Outcome,
    pub is_late: bool,
}

#[derive(Clone, Debug)]
pub enum FileEdit {
    Replace {
        vip: usize,
        sketch: Option<Sketch>,
    },
    ReplaceChecks {
        vip: usize,
        checks: Vec<CheckSketch>,
    },
    ReplaceShared(Thresholds),
    /// A rename, if only one of the two is in the file.
    SwapNames(usize, usize),
}

impl FileEdit {
    pub fn apply(&self, file: &mut File) {
        match self {
            Self::Replace { vip, sketch } => file.vips[*vip].clone_from(sketch),
            Self::ReplaceChecks { vip, checks } => {
                if let Some(sketch) = &mut file.vips[*vip] {
                    sketch.checks.clone_from(checks);
                }
            }
            Self::ReplaceShared(thresholds) => file.shared = Some(*thresholds),
            Self::SwapNames(a, b) => file.vips.swap(*a, *b),
        }
    }
}

pub fn histories() -> impl Strategy<Value = Vec<Event>> {
    let reload = (
        vec(file_edit(), 1..3),
        prop_oneof![Just(1), Just(32)],
        0..8_usize,
    )
        .prop_map(|(edits, batch, steps)| Event::Reload {
            edits,
            batch,
            steps,
        });
    let drain = (option::of(vip()), option::of(any::<bool>()))
        .prop_map(|(vip, withdraw)| Event::Drain { vip, withdraw });
    let throttle = (0..2_usize, prop_oneof![Just(0), Just(7), Just(4096)])
        .prop_map(|(router, bytes)| Event::Throttle { router, bytes });
    let milliseconds = prop_oneof![6 => 0..1500_u64, 1 => 0..100_000_u64];

    let event = prop_oneof![
        16 => vec(probe_end(), 1..4).prop_map(Event::Results),
        7 => reload,
        6 => Just(Event::NextStep),
        4 => drain,
        1 => [weighted(0.3), weighted(0.3)].prop_map(Event::MissingDefaultRoutes),
        3 => (0..3_usize).prop_map(Event::HookEnds),
        3 => (0..8_usize, prop_oneof![8 => 1..3_usize, 1 => Just(9)]).prop_map(|(nth, times)| Event::Flaps { nth, times }),
        1 => any::<bool>().prop_map(|exists| Event::PriorityFile { exists }),
        2 => Just(Event::LookForPriorityFile),
        1 => (0..2_usize).prop_map(|router| Event::Reset { router }),
        2 => throttle,
        1 => any::<bool>().prop_map(Event::Cut),
        1 => Just(Event::TakeOver),
        4 => milliseconds.prop_map(|milliseconds| Event::Wait { milliseconds }),
    ];
    vec(event, 0..80)
}

fn vip() -> impl Strategy<Value = usize> {
    0..NAMES.len()
}

fn probe_end() -> impl Strategy<Value = ProbeEnd> {
    let outcome =
        prop_oneof![6 => Just(Outcome::Pass), 3 => Just(Outcome::Fail), 2 => Just(Outcome::Unmade)];
    (0..8_usize, outcome, weighted(0.1)).prop_map(|(nth, outcome, is_late)| ProbeEnd {
        nth,
        outcome,
        is_late,
    })
}

fn file_edit() -> impl Strategy<Value = FileEdit> {
    let replace = (vip(), option::weighted(0.8, sketch()))
        .prop_map(|(vip, sketch)| FileEdit::Replace { vip, sketch });
    let replace_checks =
        (vip(), checks()).prop_map(|(vip, checks)| FileEdit::ReplaceChecks { vip, checks });
    let swap_names = (vip(), vip()).prop_map(|(a, b)| FileEdit::SwapNames(a, b));
    prop_oneof![4 => replace, 2 => replace_checks, 2 => swap_names, 1 => thresholds().prop_map(FileEdit::ReplaceShared)]
}

fn drop_after() -> impl Strategy<Value = DropAfter> {
    let delay = (0..3_u64).prop_map(|seconds| DropAfter::Delay(Duration::from_secs(seconds)));
    prop_oneof![2 => Just(DropAfter::Auto), 2 => delay, 1 => Just(DropAfter::Never)]
}

fn thresholds() -> impl Strategy<Value = Thresholds> {
    (1..3_u32, 1..3_u32).prop_map(|(rise, fall)| Thresholds { rise, fall })
}

fn checks() -> impl Strategy<Value = Vec<CheckSketch>> {
    let check = prop_oneof![
        4 => thresholds().prop_map(CheckSketch::Own),
        1 => Just(CheckSketch::Shared),
        1 => any::<bool>().prop_map(|needs_all| CheckSketch::Quorum { needs_all }),
    ];
    vec(check, 1..3)
}

prop_compose! {
    fn sketch()(
        prefixes in 1..64_u8,
        checks in checks(),
        any_check_will_do in any::<bool>(),
        withdraws in any::<bool>(),
        withdraws_without_first_check in weighted(0.3),
        holds_down in weighted(0.4),
        has_hook in any::<bool>(),
        drop_after in drop_after(),
        prepend in 0..2_u8,
        only_first_router in any::<bool>(),
        manages_addresses in any::<bool>(),
        has_priority_file in any::<bool>(),
    ) -> Sketch {
        Sketch {
            prefixes, checks, any_check_will_do, withdraws, withdraws_without_first_check, holds_down,
            has_hook, drop_after, prepend,
            only_first_router, manages_addresses, has_priority_file,
        }
    }
}
