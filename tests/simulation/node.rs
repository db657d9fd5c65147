//! A model of what the engine acts on. It does only as it is told, and notes any moment at which a
//! promise is broken.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use felis::{
    config::{Check, DropAfter, Name, ProbeTargets, Route, Vips},
    engine::{Actuators, CheckId, CheckRun, Claim, Job, Notice, VipStatus},
};
use ipnet::IpNet;

pub struct StartedCheck {
    pub id: CheckId,
    pub vip: Name,
    pub check: Arc<Check>,
}

#[derive(Default)]
pub struct Node {
    /// Whether each prefix in the filter's table is dropped.
    pub filter: BTreeMap<IpNet, bool>,
    /// The prefixes that are to start open when they enter the table.
    pub opened_ahead: BTreeSet<IpNet>,
    pub routes: BTreeMap<IpNet, Arc<Route>>,
    pub addresses: BTreeSet<IpAddr>,
    pub claims: BTreeSet<Claim>,
    /// What the engine was last told of the lower-priority file since it claimed that.
    pub told_of_priority_file: Option<bool>,
    /// The names that readers see.
    pub published: BTreeSet<Name>,
    /// The `on_change` commands that run.
    pub jobs: Vec<Arc<Job>>,
    // What has happened since the world last looked.
    pub changed_routes: Vec<IpNet>,
    pub started: Vec<StartedCheck>,
    pub stopped: Vec<CheckId>,
    pub complaint: Option<String>,
}

impl Node {
    /// Switches to a table of these VIPs. A prefix that stays keeps its flag.
    pub fn switch_table(&mut self, vips: &Vips) {
        let mut old = std::mem::take(&mut self.filter);
        old.extend(
            std::mem::take(&mut self.opened_ahead)
                .into_iter()
                .map(|prefix| (prefix, false)),
        );
        for vip in vips.values() {
            let starts_closed = vip.policy.drop_after != DropAfter::Never;
            for prefix in vip.prefixes.iter() {
                self.filter
                    .insert(*prefix, *old.get(prefix).unwrap_or(&starts_closed));
            }
        }
        if let Some(prefix) = self
            .routes
            .keys()
            .find(|prefix| !self.filter.contains_key(prefix))
        {
            self.complain(format!("{prefix} left the filter before its route"));
        }
    }

    fn complain(&mut self, complaint: String) {
        self.complaint.get_or_insert(complaint);
    }

    fn see_that_routes_are_passed(&mut self) {
        if let Some(prefix) = self
            .routes
            .keys()
            .find(|prefix| self.filter.get(prefix) != Some(&false))
        {
            self.complain(format!("{prefix} is dropped while it is announced"));
        }
    }
}

impl Actuators for Node {
    fn set_dropping(&mut self, prefix: IpNet, dropping: bool) {
        match self.filter.get_mut(&prefix) {
            Some(flag) => *flag = dropping,
            None if !dropping => drop(self.opened_ahead.insert(prefix)),
            None => self.complain(format!("{prefix} is in use before the filter knows it")),
        }
        self.see_that_routes_are_passed();
    }

    fn set_routes(&mut self, routes: Vec<(IpNet, Option<Arc<Route>>)>) {
        for (prefix, route) in routes {
            self.changed_routes.push(prefix);
            match route {
                Some(route) => self.routes.insert(prefix, route),
                None => self.routes.remove(&prefix),
            };
        }
        self.see_that_routes_are_passed();
    }

    fn start_check(&mut self, id: CheckId, vip: &Name, check: &Arc<Check>) {
        self.started.push(StartedCheck {
            id,
            vip: vip.clone(),
            check: check.clone(),
        });
    }

    fn set_targets(&mut self, _: CheckId, _: &Arc<Check>, _: Option<&ProbeTargets>) {}

    fn stop_check(&mut self, id: CheckId) {
        self.stopped.push(id);
    }

    fn run_hook(&mut self, job: Arc<Job>) {
        self.jobs.push(job);
    }

    fn set_claim(&mut self, claim: Claim, is_held: bool) {
        match &claim {
            Claim::File(_) => self.told_of_priority_file = None,
            Claim::Address(_, address) if is_held && !self.addresses.contains(address) => {
                self.complain(format!("{address} is needed before it has been added"));
            }
            Claim::Address(..) => {}
        }
        if is_held {
            self.claims.insert(claim);
        } else {
            self.claims.remove(&claim);
        }
    }

    fn notify(&mut self, _: Notice) {}

    fn publish_shared(&mut self, _: &CheckRun) {}

    fn publish(&mut self, vips: Vec<(Name, Option<Arc<VipStatus>>)>) {
        for (name, status) in vips {
            if status.is_some() {
                self.published.insert(name);
            } else {
                self.published.remove(&name);
            }
        }
    }
}
