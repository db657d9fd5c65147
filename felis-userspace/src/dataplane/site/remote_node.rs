//! What is known of one other node, round by round. There is no I/O here.

use std::{collections::VecDeque, net::IpAddr};

use felis_ebpf::encap;

use crate::dataplane::xdp::EchoRecord;

/// How many rounds may go unanswered. Rounds are counted rather than time, so that a pause of our
/// own is not taken for the other's death.
pub const MAX_MISSED_ROUNDS: u32 = 4;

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

    fn is_recent(self) -> bool {
        self.0 <= MAX_MISSED_ROUNDS
    }
}

pub struct RemoteNode {
    pub address: IpAddr,
    pub answer: Age,
    question: Age,
    /// The age of the node's first question. A node that has just started needs a round to answer.
    first_question: Age,
    pub wrong_key: Age,
    pub other_version: Age,
    /// The age of the node's last echo that reached our socket, and so met no filter.
    pub unfiltered_echo: Age,
    pub send_error: Option<String>,
    echo: Age,
    evidence: EchoRecord,
    rounds: u32,
    is_trying_mtu: bool,
    /// The largest echo of each of the last trials.
    trials: VecDeque<u64>,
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
}

impl RemoteNode {
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            answer: Age::NEVER,
            question: Age::NEVER,
            first_question: Age::NEVER,
            wrong_key: Age::NEVER,
            other_version: Age::NEVER,
            unfiltered_echo: Age::NEVER,
            send_error: None,
            echo: Age::NEVER,
            evidence: EchoRecord::default(),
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

    pub fn note_question(&mut self) {
        if !self.question.is_recent() {
            self.first_question.renew();
        }
        self.question.renew();
    }

    /// Starts a round with what the filter has seen. `evidence` is `None` without the filter.
    pub fn begin_round(&mut self, evidence: Option<EchoRecord>) {
        if let Some(evidence) = evidence {
            self.weigh(evidence);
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

        if !self.echo.is_recent() {
            self.trials.clear();
        }
        self.rounds = self.rounds.wrapping_add(1);
        self.is_trying_mtu =
            self.trials.is_empty() || self.rounds.is_multiple_of(ROUNDS_BETWEEN_TRIALS);
    }

    fn weigh(&mut self, evidence: EchoRecord) {
        let before = std::mem::replace(&mut self.evidence, evidence);
        if evidence.confirmed_at != before.confirmed_at {
            self.echo.renew();
        }
        if evidence.auth_failures != before.auth_failures {
            self.wrong_key.renew();
        }
        if self.is_trying_mtu && evidence.largest_echo > 0 {
            self.trials.push_front(evidence.largest_echo);
            self.trials.truncate(TRIALS_KEPT);
        }
    }

    fn overhead(&self) -> u16 {
        u16::try_from(encap::overhead(self.address.is_ipv6())).unwrap_or_default()
    }

    /// The lengths of this round's echoes. The small one is first, or it might queue behind others
    /// that never leave.
    pub fn echo_lengths(&self) -> Vec<u16> {
        let overhead = self.overhead();
        let mut lengths = vec![overhead + 16];
        if self.is_trying_mtu {
            lengths.extend([1400, 1450, 1500, 1500 + overhead, 9000, 9000 + overhead]);
        }
        lengths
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
        RemoteNodeStatus {
            address: self.address,
            answers,
            mtu: relays.then(|| self.mtu()),
            greeting_problem: (has_had_time && !answers).then(|| self.why_silent(port)),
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
            auth_failures: 0,
            largest_echo,
        }));
    }
    assert!(node.trials.contains(&1400));

    let silence = EchoRecord {
        largest_echo: 0,
        ..node.evidence
    };
    for _ in 0..MAX_MISSED_ROUNDS {
        assert_eq!(node.status(1).mtu, Some(1540));
        node.begin_round(Some(silence));
    }
    assert_eq!(node.status(1).mtu, None);
}
