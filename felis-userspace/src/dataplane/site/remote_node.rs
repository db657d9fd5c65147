//! What is known of one other node, round by round. There is no I/O here.

use std::{collections::VecDeque, net::IpAddr, num::NonZeroU32, time::Duration};

use felis_ebpf::{encap, site::DOUBT_TIME};

use super::uplinks::Uplink;
use crate::dataplane::xdp::EchoRecord;

/// How often each node is greeted. With `MAX_MISSED_ROUNDS`, a dead node is skipped within 750 ms.
pub const ROUND: Duration = Duration::from_millis(150);

/// How many rounds may go unanswered. Rounds are counted rather than time, so that a pause of our
/// own is not taken for the other's death.
pub const MAX_MISSED_ROUNDS: u32 = 4;

/// For how many rounds after its last echo a node may still hold connections.
#[allow(clippy::cast_possible_truncation, reason = "it is a few dozen")]
pub const DOUBT_ROUNDS: u32 = (DOUBT_TIME as u128 / ROUND.as_nanos()) as u32;

/// After how many rounds an uplink without echoes is reported. BFD has had its time by then.
const DEAD_UPLINK_ROUNDS: u32 = 20;

/// The MTU is tried every so many rounds, and the last few results are kept.
const ROUNDS_BETWEEN_TRIALS: u32 = 6;
const TRIALS_KEPT: usize = 4;

/// How many rounds ago something last happened.
#[derive(Clone, Copy)]
pub struct Age(u32);

impl Age {
    const NEVER: Self = Self(u32::MAX);

    pub fn renew(&mut self) {
        self.0 = 0;
    }

    fn grow(&mut self) {
        self.0 = self.0.saturating_add(1);
    }

    pub fn is_recent(self) -> bool {
        self.0 <= MAX_MISSED_ROUNDS
    }
}

pub struct RemoteNode {
    pub address: IpAddr,
    pub answer: Age,
    /// Whether its answers are those of 0.2.0, which takes no requests.
    pub is_outdated: bool,
    /// The nonce of its latest greeting.
    pub greeting: Option<u64>,
    question: Age,
    /// The age of the node's first question. A node that has just started needs a round to answer.
    first_question: Age,
    pub wrong_key: Age,
    pub other_version: Age,
    /// The age of the node's last echo that reached our socket, and so met no filter.
    pub unfiltered_echo: Age,
    pub send_error: Option<String>,
    echo: Age,
    /// The uplinks to choose from, each with the age of the last echo that it has carried.
    uplinks: Vec<(Uplink, Age)>,
    record: EchoRecord,
    rounds: u32,
    is_trying_mtu: bool,
    /// The largest echo of each of the last trials.
    trials: VecDeque<u64>,
}

pub struct PlannedEcho {
    /// The number of the uplink, and its interface's index.
    pub number: usize,
    pub uplink: Option<NonZeroU32>,
    /// The length of the IP packet.
    pub length: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RemoteNodeStatus {
    pub address: IpAddr,
    pub answers: bool,
    /// The path MTU to the node. `None` while the filter skips it.
    pub mtu: Option<u64>,
    /// Why the node does not answer greetings. `None` until it has had time.
    pub greeting_problem: Option<String>,
    pub relay_problem: Option<&'static str>,
    /// The uplinks by which the node cannot be reached, although it can by another.
    pub dead_uplinks: Vec<String>,
}

impl RemoteNode {
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            answer: Age::NEVER,
            is_outdated: false,
            greeting: None,
            question: Age::NEVER,
            first_question: Age::NEVER,
            wrong_key: Age::NEVER,
            other_version: Age::NEVER,
            unfiltered_echo: Age::NEVER,
            send_error: None,
            echo: Age::NEVER,
            uplinks: Vec::new(),
            record: EchoRecord::default(),
            rounds: 0,
            is_trying_mtu: false,
            trials: VecDeque::new(),
        }
    }

    /// Takes the node to be live, as a predecessor did.
    pub fn inherit(&mut self, mtu: u64) {
        self.answer.renew();
        self.echo.renew();
        self.trials.push_back(mtu);
    }

    /// Takes the node to have just fallen silent, as some node had for a predecessor.
    pub fn inherit_silence(&mut self) {
        self.echo = Age(MAX_MISSED_ROUNDS + 1);
    }

    /// Whether the node has stopped answering echoes, so lately that it may still hold connections.
    pub fn is_silent(&self) -> bool {
        !self.echo.is_recent() && self.echo.0 <= DOUBT_ROUNDS
    }

    pub fn is_current(&self) -> bool {
        self.record.is_current
    }

    /// Returns whether the uplinks have changed.
    pub fn set_uplinks(&mut self, uplinks: &[Uplink]) -> bool {
        let has_changed = !self.uplinks.iter().map(|(uplink, _)| uplink).eq(uplinks);
        if has_changed {
            self.uplinks = uplinks
                .iter()
                .map(|uplink| (uplink.clone(), Age(1)))
                .collect();
        }
        has_changed
    }

    /// The uplink whose echoes are the latest, with its number. `None` leaves it to the kernel.
    fn best_uplink(&self) -> (usize, Option<NonZeroU32>) {
        let best = self
            .uplinks
            .iter()
            .enumerate()
            .min_by_key(|(_, (_, age))| age.0);
        best.map_or((0, None), |(number, (uplink, _))| {
            (number, Some(uplink.index))
        })
    }

    /// The index of the interface to send by.
    pub fn uplink(&self) -> Option<NonZeroU32> {
        self.best_uplink().1
    }

    pub fn note_question(&mut self) {
        if !self.question.is_recent() {
            self.first_question.renew();
        }
        self.question.renew();
    }

    /// Starts a round with what the filter has seen. `record` is `None` without the filter.
    pub fn begin_round(&mut self, record: Option<EchoRecord>) {
        if let Some(record) = record {
            self.note_echoes(record);
        }
        for age in [
            &mut self.answer,
            &mut self.question,
            &mut self.first_question,
            &mut self.wrong_key,
            &mut self.other_version,
            &mut self.unfiltered_echo,
            &mut self.echo,
        ] {
            age.grow();
        }
        for (_, age) in &mut self.uplinks {
            age.grow();
        }

        if !self.echo.is_recent() {
            self.trials.clear();
        }
        self.rounds = self.rounds.wrapping_add(1);
        self.is_trying_mtu =
            self.trials.is_empty() || self.rounds.is_multiple_of(ROUNDS_BETWEEN_TRIALS);
    }

    fn note_echoes(&mut self, record: EchoRecord) {
        let before = std::mem::replace(&mut self.record, record);
        if record.confirmed_at != before.confirmed_at {
            self.echo.renew();
        }
        for (number, (_, age)) in self.uplinks.iter_mut().enumerate() {
            if record.uplinks[number] != before.uplinks[number] {
                age.renew();
            }
        }
        if record.auth_failures != before.auth_failures {
            self.wrong_key.renew();
        }
        if self.is_trying_mtu && record.largest_echo > 0 {
            self.trials.push_front(record.largest_echo);
            self.trials.truncate(TRIALS_KEPT);
        }
    }

    fn overhead(&self) -> u16 {
        u16::try_from(encap::overhead(self.address.is_ipv6())).unwrap_or_default()
    }

    /// This round's echoes: a small one by each uplink, and perhaps a trial of the MTU. The small ones
    /// are first, or they might queue behind others that never leave.
    pub fn echoes(&self) -> Vec<PlannedEcho> {
        let overhead = self.overhead();
        let echo = |(number, uplink), length| PlannedEcho {
            number,
            uplink,
            length,
        };
        let mut uplinks: Vec<_> = self
            .uplinks
            .iter()
            .map(|(uplink, _)| Some(uplink.index))
            .collect();
        if uplinks.is_empty() {
            uplinks.push(None);
        }
        let mut echoes: Vec<_> = uplinks
            .into_iter()
            .enumerate()
            .map(|by| echo(by, overhead + 16))
            .collect();
        if self.is_trying_mtu {
            let lengths = [1400, 1450, 1500, 1500 + overhead, 9000, 9000 + overhead];
            echoes.extend(lengths.map(|length| echo(self.best_uplink(), length)));
        }
        echoes
    }

    /// The path MTU. Each trial takes another path, so the smaller results count; but one may just
    /// have been a loss.
    fn mtu(&self) -> u64 {
        const MIN_MTU: u64 = 1280;
        let mut trials = Vec::from(self.trials.clone());
        trials.sort_unstable();
        let measured = trials
            .get(usize::from(trials.len() == TRIALS_KEPT))
            .copied();
        measured
            .unwrap_or(0)
            .max(MIN_MTU + u64::from(self.overhead()))
    }

    pub fn status(&self, port: u16) -> RemoteNodeStatus {
        let has_had_time = self.rounds > MAX_MISSED_ROUNDS;
        let answers = self.answer.is_recent();
        let relays = self.echo.is_recent();
        let is_dead = |age: &Age| {
            relays
                && age.0 > DEAD_UPLINK_ROUNDS
                && self.uplinks.iter().any(|(_, age)| age.is_recent())
        };
        let dead = self.uplinks.iter().filter(|(_, age)| is_dead(age));
        RemoteNodeStatus {
            address: self.address,
            answers,
            mtu: relays.then(|| self.mtu()),
            greeting_problem: (has_had_time && !answers).then(|| self.why_silent(port)),
            dead_uplinks: dead.map(|(uplink, _)| uplink.name.clone()).collect(),
            relay_problem: (has_had_time && !relays).then(|| self.why_skipped()),
        }
    }

    fn why_silent(&self, port: u16) -> String {
        if let Some(error) = &self.send_error {
            format!("cannot send to its UDP port {port}: {error}")
        } else if self.wrong_key.is_recent() {
            "wrong key: it signs with one that is not in our `site.key`".into()
        } else if self.other_version.is_recent() {
            "it speaks a later version of the protocol".into()
        } else if self.question.is_recent() && !self.first_question.is_recent() {
            format!(
                "it does not hear us: its `site.key` lacks our first key, or its UDP port {port} \
                 is blocked"
            )
        } else if self.echo.is_recent() && !self.first_question.is_recent() {
            format!(
                "its filter answers and its daemon does not: a host's firewall blocks UDP port \
                 {port}, or felis hangs there"
            )
        } else {
            format!(
                "no greeting: it is down, does not list this node, or UDP port {port} is blocked"
            )
        }
    }

    fn why_skipped(&self) -> &'static str {
        if self.unfiltered_echo.is_recent() {
            "its packets come in on an interface without the filter; see xdp.interfaces"
        } else {
            "the daemons hear each other and the filters do not: its filter is off or on another \
             interface, or a card strips VLAN tags (`ethtool -K DEVICE rxvlan off`)"
        }
    }
}

#[test]
fn node_skipped_after_four_rounds() {
    let mut node = RemoteNode::new([192, 0, 2, 1].into());
    for confirmed_at in 1..=26 {
        let largest_echo = if confirmed_at == 25 { 1400 } else { 1540 };
        node.begin_round(Some(EchoRecord {
            confirmed_at,
            largest_echo,
            ..EchoRecord::default()
        }));
    }
    assert!(node.trials.contains(&1400));

    let silence = EchoRecord {
        largest_echo: 0,
        ..node.record
    };
    for _ in 0..MAX_MISSED_ROUNDS {
        assert_eq!(node.status(1).mtu, Some(1540));
        node.begin_round(Some(silence));
    }
    assert_eq!(node.status(1).mtu, None);

    for _ in MAX_MISSED_ROUNDS..DOUBT_ROUNDS {
        assert!(node.is_silent());
        node.begin_round(Some(silence));
    }
    assert!(!node.is_silent());
}

/// `docs/site.md` tells operators what to do by these words.
#[test]
fn problems_have_their_documented_words() {
    let mut node = RemoteNode::new([192, 0, 2, 1].into());
    let is_silent_for = |node: &RemoteNode, words| node.why_silent(1).starts_with(words);
    assert!(is_silent_for(&node, "no greeting"));
    node.echo.renew();
    assert!(is_silent_for(&node, "its filter answers and its daemon"));
    node.question.renew();
    assert!(is_silent_for(&node, "it does not hear us"));
    node.wrong_key.renew();
    assert!(is_silent_for(&node, "wrong key"));
    assert!(node.why_skipped().starts_with("the daemons hear each"));
}
