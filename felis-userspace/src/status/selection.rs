//! Which VIPs a query of `/status` asks for, and in what order. It lets the page stay quick however
//! many there are.

use std::{cmp::Reverse, net::IpAddr};

use http::Uri;
use ipnet::IpNet;
use serde::Deserialize;

use super::{categories::CategorizedVip, recent_traffic::PacketRates, view::VipCategory};
use crate::engine::{Health, VipState, VipStatus};

#[derive(Debug, Default, Deserialize)]
pub struct Selection {
    /// An address, a prefix or a URL; or part of a name or of a prefix's text.
    q: Option<String>,
    state: Option<VipState>,
    #[serde(default)]
    pending: bool,
    category: Option<VipCategory>,
    sort: Option<SortOrder>,
    /// With a limit, the VIPs that are worst off come first.
    limit: Option<usize>,
    #[serde(default)]
    offset: usize,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SortOrder {
    Traffic,
}

pub(super) struct SelectedVips<'a> {
    pub page: Vec<&'a CategorizedVip<'a>>,
    /// How many there are without the offset and the limit.
    pub matched: usize,
    /// How many more `q` finds, in other states and categories.
    pub hidden: usize,
}

/// How well a VIP matches the query, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    WholeName,
    /// A prefix of the VIP holds what is sought. The longest is best.
    Owner(Reverse<u8>),
    Other,
}

impl Selection {
    pub(super) fn choose<'a>(
        &self,
        all: &'a [CategorizedVip<'a>],
        rates: Option<&PacketRates>,
    ) -> SelectedVips<'a> {
        let text = self.q.as_deref().unwrap_or_default().trim().to_lowercase();
        let sought = address_in(&text).map(IpNet::from).or(text.parse().ok());

        let (mut found, mut hidden) = (Vec::new(), 0);
        for candidate in all {
            match find(candidate.vip, &text, sought) {
                Some(quality) if self.admits(candidate) => found.push((quality, candidate)),
                Some(_) => hidden += 1,
                None => {}
            }
        }
        found.sort_by_cached_key(|(quality, candidate)| {
            let rates = self.sort.as_ref().and(rates);
            let rate = rates.map(|rates| rates.all(&candidate.vip.latest().prefixes));
            // Numbers that are not negative sort as their bits do.
            let busiest = Reverse(rate.map(f64::to_bits));
            (*quality, busiest, self.limit.map(|_| candidate.urgency()))
        });
        let page = found
            .iter()
            .skip(self.offset)
            .take(self.limit.unwrap_or(usize::MAX));
        SelectedVips {
            page: page.map(|(_, candidate)| *candidate).collect(),
            matched: found.len(),
            hidden,
        }
    }

    fn admits(&self, CategorizedVip { vip, categories }: &CategorizedVip) -> bool {
        self.state.is_none_or(|state| state == vip.state)
            && (!self.pending || vip.shadow.is_some())
            && self
                .category
                .is_none_or(|category| categories.contains(&category))
    }
}

impl CategorizedVip<'_> {
    /// How badly off the VIP is, the worst first: one that has failed and is withdrawn, and then by
    /// category, with those that fail first in each.
    fn urgency(&self) -> impl Ord + use<> {
        let is_healthy = self.vip.health == Health::Healthy;
        let is_down = !is_healthy && self.vip.state == VipState::Withdrawn;
        let [first, second] = [0, 1].map(|nth| self.categories.get(nth).copied());
        (
            !is_down,
            first,
            is_healthy,
            second.unwrap_or(VipCategory::Announced),
        )
    }
}

/// The address in `192.0.2.1`, `[2001:db8::1]:53` or `https://192.0.2.1/index.html`.
fn address_in(text: &str) -> Option<IpAddr> {
    let parse = |host: &str| host.trim_matches(['[', ']']).parse().ok();
    parse(text).or_else(|| parse(text.parse::<Uri>().ok()?.host()?))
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
