//! `/api/v1/vips/{name}`: all that is known of one VIP.

use std::time::{Duration, Instant};

use super::{
    categories::SessionsAndTraffic,
    routes::{self, Advertised},
    snapshot,
    store::StatusStore,
    view::{self, EventKind},
};
use crate::{
    clock,
    config::{DropAfter, Expression, Priority, Vip},
    engine::VipStatus,
    text,
};

const MAX_EVENTS: usize = 20;

pub fn of_vip(
    store: &StatusStore,
    status: &VipStatus,
    neighbors: &[Advertised],
) -> view::VipDetails {
    let mut events = store.events.after(0);
    // A neighbor or an interface may have the same name.
    events.retain(|event| {
        event.subject.as_ref() == Some(&status.name)
            && !matches!(
                event.kind,
                EventKind::Neighbor | EventKind::Interface | EventKind::TakeOver
            )
    });
    events.drain(..events.len().saturating_sub(MAX_EVENTS));

    let (list, routes_omitted) = routes::of_vip(store, status, neighbors);
    let mut observed = SessionsAndTraffic::of(store);
    view::VipDetails {
        vip: snapshot::vip(store, &observed.categorize(status), &mut observed),
        now: clock::wall(Instant::now()),
        settings: settings(&status.definition),
        events,
        routes: list.routes,
        not_sent: list.not_sent,
        routes_omitted,
    }
}

/// The settings that govern the VIP. None shows a command, which may hold a secret.
fn settings(vip: &Vip) -> Vec<view::Setting> {
    let mut settings = Vec::new();
    let mut add = |key: &str, value: String| {
        settings.push(view::Setting {
            key: key.into(),
            value,
        });
    };
    for check in &vip.checks {
        let kind = check.spec.kind().as_str();
        let how = match check.counted_vips() {
            [] => format!(
                "{kind}, every {:?}, timeout {:?}, rise {}, fall {}",
                check.interval, check.timeout, check.rise, check.fall
            ),
            names => format!("counts {}", text::some_of(names)),
        };
        add(&format!("check {}", check.name), how);
    }

    let names: Vec<_> = vip.checks.iter().map(|check| &*check.name).collect();
    let spell = |expression: &Expression| expression.spell(&names);
    let policy = &vip.policy;
    if !names.is_empty() {
        add("checks_policy", spell(&vip.checks_policy));
        if let Some(expression) = &policy.withdraw_unless {
            add("withdraw_unless", spell(expression));
        }
    }
    add("fail_action", policy.fail_action.as_str().into());
    let drop_after = match policy.drop_after {
        DropAfter::Auto => format!("0s, or {:?} if planned", DropAfter::PLANNED_DELAY),
        DropAfter::Never => "never".into(),
        DropAfter::Delay(Duration::ZERO) => "0s".into(),
        DropAfter::Delay(delay) => format!("{delay:?}"),
    };
    add("drop_after", drop_after);
    if let Some(rule) = &policy.hold_down {
        add(
            "hold_down",
            format!("{:?} at first, and up to {:?}", rule.initial, rule.max),
        );
    }
    if policy.on_change.is_some() {
        add("on_change", "a command".into());
    }
    if let Some(path) = &policy.lower_priority_file {
        add("lower_priority_file", path.display().to_string());
    }
    if !policy.node_drain {
        add("node_drain", "false".into());
    }
    let route = &policy.routes[Priority::Normal];
    if policy.routes.are_for_nobody() {
        add("neighbors", "none".into());
    } else if let Some(neighbors) = &route.neighbors {
        add("neighbors", text::some_of(neighbors));
    }
    if !route.by_neighbor.is_empty() {
        add("by_neighbor", text::some_of(route.by_neighbor.keys()));
    }
    if let Some(weight) = policy.routes.weight() {
        add("weight", weight.number().to_string());
    }
    if !policy.ramp_up.is_zero() {
        add("ramp_up", format!("{:?}", policy.ramp_up));
    }
    if let Some(interface) = &vip.managed_on {
        add("manage_address", format!("on {interface}"));
    }
    settings
}
