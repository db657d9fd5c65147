//! Which VIPs a query of `/status` asks for, and in what order. It lets the page stay quick however
//! many there are.

use std::{cmp::Reverse, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serde::Deserialize;

use crate::engine::{Health, VipState, VipStatus};

#[derive(Debug, Default, Deserialize)]
pub struct Selection {
    /// An address or a prefix; or part of a name or of a prefix's text.
    q: Option<String>,
    state: Option<VipState>,
    #[serde(default)]
    pending: bool,
    /// With a limit, the VIPs that are worst off come first.
    limit: Option<usize>,
    #[serde(default)]
    offset: usize,
}

/// How well a VIP matches the query, the best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    WholeName,
    /// A prefix of the VIP holds what is sought. The longest is best.
    Owner(Reverse<u8>),
    Other,
}

/// How badly off a VIP is, the worst first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    WithdrawnAndFailing,
    Withdrawn,
    Failing,
    Pending,
    Pessimized,
    Well,
}

impl Selection {
    /// The selected VIPs, and how many there are without the offset and the limit.
    pub(super) fn choose<'a>(&self, all: &'a [Arc<VipStatus>]) -> (Vec<&'a VipStatus>, usize) {
        let text = self.q.as_deref().unwrap_or_default().trim().to_lowercase();
        let address = text.trim_matches(['[', ']']).parse::<IpAddr>();
        let sought = address.map(IpNet::from).or(text.parse()).ok();

        let mut found = Vec::new();
        for vip in all {
            let is_in_state = self.state.is_none_or(|state| state == vip.state);
            if is_in_state && (!self.pending || vip.shadow.is_some()) {
                found.extend(find(vip, &text, sought).map(|quality| (quality, &**vip)));
            }
        }
        let matched = found.len();
        found.sort_by(|(a, first), (b, second)| {
            let by_urgency = |vip| self.limit.map(|_| urgency(vip));
            a.cmp(b)
                .then_with(|| by_urgency(first).cmp(&by_urgency(second)))
        });
        let page = found
            .into_iter()
            .skip(self.offset)
            .take(self.limit.unwrap_or(usize::MAX));
        (page.map(|(_, vip)| vip).collect(), matched)
    }
}

fn find(vip: &VipStatus, text: &str, sought: Option<IpNet>) -> Option<Match> {
    if text.is_empty() {
        return Some(Match::Other);
    }
    let name = vip.name.to_lowercase();
    if name == text {
        return Some(Match::WholeName);
    }

    let prefixes = vip.latest().prefixes.iter();
    let owning = prefixes
        .clone()
        .filter(|prefix| sought.is_some_and(|sought| prefix.contains(&sought)));
    if let Some(length) = owning.map(IpNet::prefix_len).max() {
        return Some(Match::Owner(Reverse(length)));
    }
    let is_near = |prefix: &IpNet| {
        sought.is_some_and(|sought| sought.contains(prefix)) || prefix.to_string().contains(text)
    };
    (name.contains(text) || prefixes.clone().any(is_near)).then_some(Match::Other)
}

fn urgency(vip: &VipStatus) -> Urgency {
    let is_failing = vip.health != Health::Healthy;
    match vip.state {
        VipState::Withdrawn if is_failing => Urgency::WithdrawnAndFailing,
        VipState::Withdrawn => Urgency::Withdrawn,
        _ if is_failing => Urgency::Failing,
        _ if vip.shadow.is_some() => Urgency::Pending,
        VipState::Pessimized => Urgency::Pessimized,
        VipState::Announced => Urgency::Well,
    }
}
