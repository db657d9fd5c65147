//! A small config file, and what it means.

use std::{net::IpAddr, sync::Arc, time::Duration};

use felis::config::{
    Always, Attributes, Check, CheckSpec, CommandLine, DropAfter, Expression, FailAction, HoldDown,
    Hook, Interface, Name, Origin, Policy, Prefixes, PriorityRoutes, Quorum, Route, Vip, Vips,
};
use ipnet::IpNet;

pub const NAMES: [&str; 3] = ["a", "b", "c"];
pub const PRIORITY_FILE: &str = "/lower";
const HOLD_DOWN: HoldDown = HoldDown {
    initial: Duration::from_millis(500),
    max: Duration::from_millis(1800),
};

#[derive(Default)]
pub struct File {
    /// A sketch for each name that is in the file.
    pub vips: [Option<Sketch>; NAMES.len()],
    /// The thresholds of the one top-level check, unless they are the defaults.
    pub shared: Option<Thresholds>,
}

/// One VIP's part of a file.
#[derive(Clone, Debug)]
#[allow(clippy::struct_excessive_bools, reason = "each is a key of its own")]
pub struct Sketch {
    /// A bit for each of six prefixes. One that another VIP has is left out.
    pub prefixes: u8,
    pub checks: Vec<CheckSketch>,
    pub any_check_will_do: bool,
    pub withdraws: bool,
    pub withdraws_without_first_check: bool,
    pub holds_down: bool,
    pub has_hook: bool,
    pub drop_after: DropAfter,
    pub prepend: u8,
    pub only_first_router: bool,
    pub manages_addresses: bool,
    pub has_priority_file: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum CheckSketch {
    Own(Thresholds),
    Shared,
    /// A check that counts the VIPs before its own, of which it needs one or all.
    Quorum {
        needs_all: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub rise: u32,
    pub fall: u32,
}

/// What the file means. An earlier VIP takes a prefix from a later one, so prefixes move between
/// VIPs.
pub fn vips(file: &File) -> Vips {
    let mut vips = Vips::new();
    let mut taken = 0;
    for (name, sketch) in NAMES.into_iter().zip(&file.vips) {
        let Some(sketch) = sketch else { continue };
        let own = sketch.prefixes & !taken;
        taken |= own;
        if own != 0 {
            let checks = sketch.checks(file, &vips);
            vips.insert(name.into(), Arc::new(sketch.vip(name, own, checks)));
        }
    }
    vips
}

impl Sketch {
    fn checks(&self, file: &File, earlier: &Vips) -> Vec<Arc<Check>> {
        let mut checks = Vec::new();
        for (sketch, name) in self.checks.iter().zip(["x", "y"]) {
            checks.push(Arc::new(match *sketch {
                CheckSketch::Own(thresholds) => check(name, Some(thresholds)),
                CheckSketch::Quorum { needs_all } if !earlier.is_empty() => {
                    quorum(name, earlier, needs_all)
                }
                _ => Check {
                    is_shared: true,
                    ..check("shared", file.shared)
                },
            }));
        }
        checks.dedup();
        checks
    }

    fn vip(&self, name: &str, prefix_bits: u8, checks: Vec<Arc<Check>>) -> Vip {
        let prefixes = (0..6).filter(|bit| prefix_bits >> bit & 1 == 1).map(prefix);
        let terms = (0..checks.len()).map(Expression::Check).collect();
        let neighbors = self.only_first_router.then(|| ["r0".into()].into());
        Vip {
            name: name.into(),
            prefixes: Prefixes(prefixes.collect()),
            checks,
            checks_policy: if self.any_check_will_do {
                Expression::Any(terms)
            } else {
                Expression::All(terms)
            },
            managed_on: self.manages_addresses.then(|| Interface("lo".into())),
            keeps_connections: false,
            quic_ports: [0; 8],
            is_service: false,
            shared_with: Vec::new(),
            filter: None,
            policy: Policy {
                fail_action: if self.withdraws {
                    FailAction::Withdraw
                } else {
                    FailAction::LowerPriority
                },
                withdraw_unless: self
                    .withdraws_without_first_check
                    .then(|| Expression::Check(0).into()),
                hold_down: self.holds_down.then(|| HOLD_DOWN.into()),
                on_change: self.has_hook.then(hook),
                lower_priority_file: self.has_priority_file.then(|| PRIORITY_FILE.into()),
                drop_after: self.drop_after,
                node_drain: true,
                ramp_up: Duration::ZERO,
                routes: Arc::new(PriorityRoutes::new(
                    &Route {
                        neighbors,
                        ..Route::for_all(self.attributes(0))
                    },
                    self.attributes(6),
                )),
            },
        }
    }

    fn attributes(&self, more_prepends: u8) -> Attributes {
        Attributes {
            origin: Origin::Igp,
            prepend: self.prepend + more_prepends,
            communities: [].into(),
            med: None,
            local_pref: 100,
            weight: None,
        }
    }
}

fn prefix(bit: u8) -> IpNet {
    match bit {
        ..3 => IpAddr::from([198, 51, 100, bit]).into(),
        // It covers the three before it.
        3 => "198.51.100.0/24".parse().unwrap(),
        _ => IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, bit.into()]).into(),
    }
}

fn check(name: &str, thresholds: Option<Thresholds>) -> Check {
    let Thresholds { rise, fall } = thresholds.unwrap_or(Thresholds { rise: 1, fall: 1 });
    Check {
        rise,
        fall,
        ..Check::new(name.into(), CheckSpec::Always(Arc::new(Always)))
    }
}

fn quorum(name: &str, counted: &Vips, needs_all: bool) -> Check {
    let names: Vec<Name> = counted.keys().cloned().collect();
    let at_least = if needs_all { names.len() } else { 1 };
    Check::new(
        name.into(),
        CheckSpec::Quorum(Arc::new(Quorum { names, at_least })),
    )
}

fn hook() -> Arc<Hook> {
    let command = CommandLine {
        program: "true".into(),
        arguments: Vec::new(),
    };
    Arc::new(Hook {
        command,
        timeout: Duration::from_secs(1),
    })
}
