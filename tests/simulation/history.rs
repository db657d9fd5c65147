//! What can happen.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use felis::config::{
    Attributes, Check, CheckSpec, Community, Expression, FailAction, Name, Policy, Prefixes, Route,
    Vip,
};
use ipnet::IpNet;
use proptest::{collection::vec, option, prelude::*};

pub const NAMES: [&str; 3] = ["a", "b", "c"];

/// One VIP's part of a file.
#[derive(Clone, Debug)]
pub struct Sketch {
    /// A bit for each of six prefixes. One that another VIP has is left out.
    prefixes: u8,
    /// Each check's rise and fall.
    checks: Vec<(u32, u32)>,
    any: bool,
    withdraws: bool,
    drop_after: Option<u64>,
    prepend: u8,
    only_first_router: bool,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// A result for the nth running check or, if it is late, for the nth that has been stopped.
    Result {
        nth: usize,
        passes: bool,
        late: bool,
    },
    /// Changes one VIP in the file, and reloads.
    Reload {
        vip: usize,
        sketch: Option<Sketch>,
    },
    /// Changes only a VIP's checks.
    Tweak {
        vip: usize,
        checks: Vec<(u32, u32)>,
    },
    Drain {
        vip: Option<usize>,
        withdraw: Option<bool>,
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
    Wait {
        milliseconds: u64,
    },
}

pub fn histories() -> impl Strategy<Value = Vec<Step>> {
    let checks = || vec((1..3_u32, 1..3_u32), 1..3);
    let sketch = (
        1..64_u8,
        checks(),
        any::<[bool; 3]>(),
        option::weighted(0.8, 0..3_u64),
        0..2_u8,
    )
        .prop_map(
            |(prefixes, checks, [any, withdraws, only_first_router], drop_after, prepend)| Sketch {
                prefixes,
                checks,
                any,
                withdraws,
                drop_after,
                prepend,
                only_first_router,
            },
        );
    let step = prop_oneof![
        20 => (0..8_usize, prop::bool::weighted(0.7), prop::bool::weighted(0.1)).prop_map(|(nth, passes, late)| Step::Result { nth, passes, late }),
        5 => (0..NAMES.len(), option::weighted(0.85, sketch)).prop_map(|(vip, sketch)| Step::Reload { vip, sketch }),
        2 => (0..NAMES.len(), checks()).prop_map(|(vip, checks)| Step::Tweak { vip, checks }),
        2 => (option::of(0..NAMES.len()), option::of(any::<bool>())).prop_map(|(vip, withdraw)| Step::Drain { vip, withdraw }),
        1 => (0..2_usize).prop_map(|router| Step::Reset { router }),
        2 => (0..2_usize, prop_oneof![Just(0), Just(7), Just(4096)]).prop_map(|(router, bytes)| Step::Throttle { router, bytes }),
        1 => any::<bool>().prop_map(Step::Cut),
        4 => prop_oneof![8 => 0..1500_u64, 1 => 0..100_000_u64].prop_map(|milliseconds| Step::Wait { milliseconds }),
    ];
    vec(step, 0..80)
}

pub type File = [Option<Sketch>; NAMES.len()];

/// The file after a step that edits it.
pub fn edited(file: &File, step: &Step) -> File {
    let mut file = file.clone();
    match step {
        Step::Reload { vip, sketch } => file[*vip].clone_from(sketch),
        Step::Tweak { vip, checks } => file[*vip]
            .iter_mut()
            .for_each(|sketch| sketch.checks.clone_from(checks)),
        _ => {}
    }
    file
}

/// What the file means. An earlier VIP takes a prefix from a later one, so prefixes move between VIPs.
pub fn vips(file: &File) -> BTreeMap<Name, Arc<Vip>> {
    let mut taken = 0;
    let vips = NAMES.iter().zip(file).filter_map(|(name, sketch)| {
        let own = sketch.as_ref()?.prefixes & !taken;
        taken |= own;
        (own != 0).then_some(((*name).into(), vip(name, sketch.as_ref()?, own).into()))
    });
    vips.collect()
}

fn vip(name: &str, sketch: &Sketch, own: u8) -> Vip {
    let address = |bit: u8| -> std::net::IpAddr {
        if bit < 4 {
            [198, 51, 100, bit].into()
        } else {
            [0x2001, 0xdb8, 0, 0, 0, 0, 0, bit.into()].into()
        }
    };
    let prefixes = (0..6)
        .filter(|bit| own >> bit & 1 == 1)
        .map(|bit| IpNet::from(address(bit)));
    let checks = sketch
        .checks
        .iter()
        .zip(["x", "y"])
        .map(|(&(rise, fall), name)| {
            let interval = Duration::from_secs(1);
            let timeout = Duration::from_millis(100);
            Arc::new(Check {
                name: name.into(),
                interval,
                timeout,
                rise,
                fall,
                detailed_metrics: false,
                guard: None,
                spec: CheckSpec::Always,
            })
        });
    let route = |more: u8, communities: &[Community]| {
        let attributes = Attributes {
            prepend: sketch.prepend + more,
            communities: communities.iter().copied().collect(),
            med: None,
            local_pref: 100,
        };
        Arc::new(Route {
            attributes: attributes.into(),
            neighbors: sketch.only_first_router.then(|| ["r0".into()].into()),
        })
    };
    let terms = (0..sketch.checks.len()).map(Expression::Check).collect();
    Vip {
        name: name.into(),
        prefixes: Prefixes(prefixes.collect()),
        checks: checks.collect(),
        checks_policy: if sketch.any {
            Expression::Any(terms)
        } else {
            Expression::All(terms)
        },
        managed_on: None,
        policy: Policy {
            fail_action: if sketch.withdraws {
                FailAction::Withdraw
            } else {
                FailAction::LowerPriority
            },
            lower_priority_file: None,
            drop_after: sketch.drop_after.map(Duration::from_secs),
            normal: route(0, &[]),
            lower: route(6, &[]),
            drained: route(6, &[Community::GRACEFUL_SHUTDOWN]),
        },
    }
}
