//! A VIP's `policy`: what its routes carry, and what failure does to them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::Duration,
};

use super::{
    Name, Secret,
    check::Verify,
    declare::{keywords, table},
    expression::Expression,
    hook::Hook,
    neighbor::{AdditionsTable, NeighborSummary},
    parse_duration,
    priority::{Priority, PriorityRoutes, SharedRoutes},
    reader::{Key, Reader},
    route::{Additions, Attributes, Community, Origin, Route},
    value::{At, Number, Scalar, Unsigned, same_word},
    vip_checks::VipChecks,
    weight::Weight,
};

keywords!(FailAction {
    Withdraw = "withdraw",
    LowerPriority = "lower_priority",
});

/// When a withdrawn prefix's packets are dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DropAfter {
    /// The key is not given: at once, or after `PLANNED_DELAY` if the VIP is still healthy.
    Auto,
    Delay(Duration),
    Never,
}

impl DropAfter {
    /// How long a healthy VIP goes on answering while the routers act on its withdrawal.
    pub const PLANNED_DELAY: Duration = Duration::from_secs(3);

    /// The time from the withdrawal to the first drop. `None` is never.
    pub const fn delay(self, is_planned: bool) -> Option<Duration> {
        match self {
            Self::Auto if is_planned => Some(Self::PLANNED_DELAY),
            Self::Auto => Some(Duration::ZERO),
            Self::Delay(delay) => Some(delay),
            Self::Never => None,
        }
    }
}

impl Scalar for DropAfter {
    fn parse(text: &str) -> Result<Self, String> {
        if same_word(text, "never") {
            return Ok(Self::Never);
        }
        parse_duration(text)
            .map(Self::Delay)
            .map_err(|error| format!("{error}, or \"never\""))
    }

    fn schema() -> serde_json::Value {
        <Duration as Scalar>::schema()
    }
}

table!(PolicyTable {
    /// What happens to the route of a VIP that was healthy and fails. Default `lower_priority`.
    fail_action: FailAction,
    /// An expression over checks. Unless it is true the VIP is withdrawn, whatever `fail_action`
    /// says.
    withdraw_unless: String,
    /// Keep a VIP down for longer each time that it fails soon after recovering.
    hold_down: HoldDownTable,
    /// A command to run after each change of state, as a list. No shell is involved.
    on_change: Vec<Secret>,
    /// How long that may take. Default 10s.
    on_change_timeout: Duration,
    /// While this file exists, the route has the lower priority.
    lower_priority_file: PathBuf,
    /// How long after a withdrawal packets are dropped, or "never". Default 0s, and 3s for the
    /// planned withdrawal of a healthy VIP.
    drop_after: DropAfter,
    /// Whether a drain of the whole node takes this VIP too. Default true.
    node_drain: bool,
    /// The attributes of the normal route.
    announce: AnnounceTable,
    /// The attributes of the pessimized route.
    lower_priority: LowerPriorityTable,
    /// What is added to the route for one neighbor alone, by that neighbor's name.
    by_neighbor: BTreeMap<Name, At<AdditionsTable>>,
    /// How long the VIP takes to reach `announce.weight` once it is announced. Default 0s.
    ramp_up: Duration,
});

table!(HoldDownTable {
    /// How long the first hold lasts. Default 10s.
    initial: Duration,
    /// The longest hold, and how long after recovering a failure counts as soon. Default 10m.
    max: Duration,
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HoldDown {
    pub initial: Duration,
    pub max: Duration,
}

impl HoldDownTable {
    fn resolve(self, reader: &mut Reader) -> Option<HoldDown> {
        let default_initial = Duration::from_secs(10).min(self.max.value.unwrap_or(Duration::MAX));
        let initial = self.initial.value.unwrap_or(default_initial);
        let max = self
            .max
            .value
            .unwrap_or(initial.max(Duration::from_mins(10)));
        if initial.is_zero() {
            reader.refuse(
                self.initial.span,
                "a hold cannot last 0s; leave `hold_down` out",
            )
        } else if max < initial {
            reader.refuse(
                self.max.span,
                format!("`max` is less than `initial` ({initial:?})"),
            )
        } else {
            Some(HoldDown { initial, max })
        }
    }
}

table!(AnnounceTable {
    /// Extra copies of our ASN in the path. Default 0.
    as_path_prepend: Number<u8, 0, 16>,
    /// Such as 65001:100, 65001:1:2 or no-export.
    communities: Vec<Community>,
    /// The multi-exit discriminator.
    med: Unsigned,
    /// For iBGP. Default 100.
    local_pref: Unsigned,
    /// This node's share of the traffic, against the other nodes' weights. It is sent as that many
    /// Mbit/s of link bandwidth.
    weight: Number<u16, 1, 10_000>,
});

table!(LowerPriorityTable {
    /// Copies of our ASN added to those of `announce`. Default 6.
    as_path_prepend: Number<u8, 1, 16>,
    /// Merged with those of `announce`.
    communities: Vec<Community>,
    /// Default: that of `announce`.
    med: Unsigned,
    /// For iBGP. Default 50.
    local_pref: Unsigned,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub fail_action: FailAction,
    pub withdraw_unless: Option<Box<Expression>>,
    pub hold_down: Option<Box<HoldDown>>,
    pub on_change: Option<Arc<Hook>>,
    pub lower_priority_file: Option<PathBuf>,
    pub drop_after: DropAfter,
    pub node_drain: bool,
    pub ramp_up: Duration,
    pub routes: Arc<PriorityRoutes>,
}

impl Policy {
    /// The policy of a VIP in a file that gives no `policy`.
    pub(super) fn defaults() -> &'static Self {
        static DEFAULTS: LazyLock<Policy> = LazyLock::new(|| {
            let attributes = |prepend, local_pref| Attributes {
                origin: Origin::Igp,
                prepend,
                communities: BTreeSet::new(),
                med: None,
                local_pref,
                weight: None,
            };
            Policy {
                fail_action: FailAction::LowerPriority,
                withdraw_unless: None,
                hold_down: None,
                on_change: None,
                lower_priority_file: None,
                drop_after: DropAfter::Auto,
                node_drain: true,
                ramp_up: Duration::ZERO,
                routes: Arc::new(PriorityRoutes::new(
                    &Route::for_all(attributes(0, 100)),
                    attributes(6, 50),
                )),
            }
        });
        &DEFAULTS
    }
}

impl AnnounceTable {
    fn resolve(self, default: &Attributes) -> Attributes {
        let mut communities = default.communities.clone();
        communities.extend(self.communities.value.into_iter().flatten());
        Attributes {
            origin: Origin::Igp,
            prepend: self.as_path_prepend.or(Number(default.prepend)).0,
            communities,
            med: self.med.value.map(|med| med.0).or(default.med),
            local_pref: self.local_pref.or(Number(default.local_pref)).0,
            weight: self
                .weight
                .value
                .map(|weight| Weight::new(weight.0))
                .or(default.weight),
        }
    }
}

impl LowerPriorityTable {
    fn resolve(self, normal: &Attributes, defaults: &Policy) -> Attributes {
        let default_lower = &defaults.routes[Priority::Lower].attributes;
        let default_normal = &defaults.routes[Priority::Normal].attributes;
        let added = self
            .as_path_prepend
            .or(Number(default_lower.prepend - default_normal.prepend));
        let default_med = if default_lower.med == default_normal.med {
            None
        } else {
            default_lower.med
        };
        let mut communities = &normal.communities | &default_lower.communities;
        communities.extend(self.communities.value.into_iter().flatten());
        Attributes {
            origin: Origin::Igp,
            prepend: normal.prepend + added.0,
            communities,
            med: self
                .med
                .value
                .map(|med| med.0)
                .or(default_med)
                .or(normal.med),
            local_pref: self.local_pref.or(Number(default_lower.local_pref)).0,
            weight: normal.weight,
        }
    }
}

/// What a policy is resolved with.
pub(super) struct PolicyContext<'a> {
    /// The values of the keys that are not given. Their communities stay in any case.
    pub defaults: &'a Policy,
    /// The neighbors that the VIP is announced to. `None` is all.
    pub audience: Option<&'a BTreeSet<Name>>,
    pub neighbors: &'a [NeighborSummary],
    /// The VIP's checks. `None` if they have an error.
    pub checks: Option<&'a VipChecks>,
    pub routes: &'a mut SharedRoutes,
    pub verify: Verify<'a>,
}

impl PolicyTable {
    /// Refuses the keys that name checks, in a policy that is the default of many Services.
    pub fn refuse_checks(&self, reader: &mut Reader) {
        if let Some(span) = self.withdraw_unless.given_at() {
            reader.error(
                span,
                "this names checks, and so belongs in a Service's `felis/vip`",
            );
        }
    }

    #[allow(clippy::needless_pass_by_value, reason = "it holds only references")]
    pub fn resolve(self, context: PolicyContext, reader: &mut Reader) -> Option<Policy> {
        let defaults = context.defaults;
        let withdraw_unless = (self.withdraw_unless.value.zip(context.checks))
            .and_then(|(text, checks)| checks.compile(&text, self.withdraw_unless.span, reader));
        let hold_down = self.hold_down.value.and_then(|table| table.resolve(reader));
        let on_change = Hook::resolve(
            self.on_change,
            &self.on_change_timeout,
            &mut *context.verify,
            reader,
        );

        let announce = self.announce.or_empty(reader)?;
        let worse = self.lower_priority.or_empty(reader)?;
        let span = if worse.communities.given {
            worse.communities.span
        } else {
            announce.communities.span
        };
        let normal = announce.resolve(&defaults.routes[Priority::Normal].attributes);
        let lower = worse.resolve(&normal, defaults);
        if normal.weight.is_none() && self.ramp_up.value.is_some_and(|length| !length.is_zero()) {
            reader.error(
                self.ramp_up.span,
                "`ramp_up` needs `announce.weight`, on every node",
            );
        }
        let normal = Route {
            attributes: Arc::new(normal),
            neighbors: context.audience.cloned(),
            by_neighbor: resolve_by_neighbor(self.by_neighbor, &context, reader),
        };
        let routes = context.routes.share(normal, lower);
        reader.accept(
            span,
            ensure_fits(&routes[Priority::Drained], context.neighbors),
        )?;

        Some(Policy {
            fail_action: self.fail_action.or(defaults.fail_action),
            withdraw_unless: withdraw_unless.map(Box::new),
            hold_down: hold_down.map(Box::new).or(defaults.hold_down.clone()),
            on_change: on_change.map(Arc::new).or(defaults.on_change.clone()),
            lower_priority_file: self
                .lower_priority_file
                .value
                .or(defaults.lower_priority_file.clone()),
            drop_after: self.drop_after.or(defaults.drop_after),
            node_drain: self.node_drain.or(defaults.node_drain),
            ramp_up: self.ramp_up.or(defaults.ramp_up),
            routes,
        })
    }
}

fn resolve_by_neighbor(
    key: Key<BTreeMap<Name, At<AdditionsTable>>>,
    context: &PolicyContext,
    reader: &mut Reader,
) -> BTreeMap<Name, Additions> {
    let mut by_neighbor = context.defaults.routes[Priority::Normal]
        .by_neighbor
        .clone();
    for (name, At { value: table, span }) in key.value.into_iter().flatten() {
        if NeighborSummary::require(&name, span, context.neighbors, reader)
            && context.audience.is_some_and(|names| !names.contains(&name))
        {
            reader.warn(
                span,
                "this has no effect, since `neighbors` leaves that neighbor out",
            );
        }
        by_neighbor.insert(name, table.resolve());
    }
    by_neighbor
}

/// Fails unless every neighbor's UPDATE has room for the route's communities.
fn ensure_fits(route: &Route, neighbors: &[NeighborSummary]) -> Result<(), String> {
    let attributes = &route.attributes;
    let added = |neighbor: &NeighborSummary| {
        neighbor.added_bytes
            + route
                .by_neighbor
                .get(&neighbor.name)
                .map_or(0, Additions::bytes)
    };
    let sent_to = neighbors
        .iter()
        .filter(|neighbor| route.is_for(&neighbor.name));
    let reserved = sent_to.map(added).max().unwrap_or(0)
        + attributes.weight.map_or(0, |_| Attributes::WEIGHT_BYTES);
    let needed: usize = attributes
        .communities
        .iter()
        .map(|community| community.bytes())
        .sum();
    let room = Attributes::COMMUNITY_BYTES.saturating_sub(reserved);
    if needed > room {
        return Err(format!(
            "these communities take {needed} bytes, and a 4,096-byte UPDATE has room for {room}"
        ));
    }
    Ok(())
}
