//! The time that a packet takes under `BPF_PROG_TEST_RUN`, less that of an empty program.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    slice,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use felis::dataplane::xdp::Filter;
use felis_lab::frame::test_run;
use rustix::time::{ClockId, clock_gettime};

use super::filters::counted;
use crate::bench::report::{Figure, Report};

/// How many rounds to run. Each has another frame, so that no lucky or unlucky one decides.
const ROUNDS: u32 = 61;
/// The runs in a round: few enough that the machine's speed hardly changes meanwhile.
const REPEAT: u32 = 50_000;

const XDP_DROP: u32 = 1;
const XDP_PASS: u32 = 2;

/// What should become of a frame.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Dropped,
    Passed,
    /// Passed, and not counted.
    NoVips,
}

pub struct Peer<'a> {
    pub name: &'a str,
    pub program: BorrowedFd<'a>,
}

impl<'a> Peer<'a> {
    pub fn new(name: &'a str, program: &'a impl AsFd) -> Self {
        let program = program.as_fd();
        Self { name, program }
    }
}

pub struct Timer<'a> {
    pub empty: OwnedFd,
    pub report: &'a mut Report,
}

impl Timer<'_> {
    /// Times the programs in turn. `frame` makes a frame from any number.
    pub fn compare(
        &mut self,
        measure: &str,
        frame: impl Fn(u32) -> Vec<u8>,
        expected: Expected,
        ours: &Filter,
        peers: &[Peer],
    ) -> Result<()> {
        eprintln!("{measure}");
        let costs = self
            .own_costs(ROUNDS, frame, expected, ours, peers)
            .context(measure.to_owned())?;
        let names = ["felis"]
            .into_iter()
            .chain(peers.iter().map(|peer| peer.name));
        for (name, samples) in names.zip(costs) {
            for sample in samples {
                self.report
                    .add(&format!("Own cost: {measure}"), "ns", name, sample);
            }
        }
        Ok(())
    }

    /// felis's own cost, as a share of the peer's.
    pub fn ratio(
        &mut self,
        frame: impl Fn(u32) -> Vec<u8>,
        expected: Expected,
        ours: &Filter,
        peer: &Peer,
    ) -> Result<f64> {
        let costs = self.own_costs(ROUNDS / 4, frame, expected, ours, slice::from_ref(peer))?;
        let medians: Vec<_> = costs
            .into_iter()
            .map(|samples| Figure::of(samples).median)
            .collect();
        Ok(medians[0] / medians[1])
    }

    /// The samples of felis, and then those of each peer.
    fn own_costs(
        &mut self,
        rounds: u32,
        frame: impl Fn(u32) -> Vec<u8>,
        expected: Expected,
        ours: &Filter,
        peers: &[Peer],
    ) -> Result<Vec<Vec<f64>>> {
        let verdict = match expected {
            Expected::Dropped => XDP_DROP,
            Expected::Passed | Expected::NoVips => XDP_PASS,
        };
        let felis = Peer::new("felis", &*ours.objects.program);
        let counted_before = counted(ours)?;

        let mut costs = vec![Vec::new(); 1 + peers.len()];
        for round in 0..rounds {
            let frame = frame(round * 7919);
            let harness = nanoseconds(self.empty.as_fd(), &frame, XDP_DROP)?;
            self.report
                .add("An empty program", "ns", "the harness itself", harness);
            for (subject, samples) in [&felis].into_iter().chain(peers).zip(&mut costs) {
                samples.push(nanoseconds(subject.program, &frame, verdict)? - harness);
            }
        }

        let runs = if expected == Expected::NoVips {
            0
        } else {
            rounds * REPEAT
        };
        ensure!(
            counted(ours)? - counted_before == u64::from(runs),
            "felis miscounted"
        );
        Ok(costs)
    }
}

/// The mean of a run, by this thread's own clock. The kernel's figure is in whole nanoseconds, which
/// is too coarse.
fn nanoseconds(program: BorrowedFd, frame: &[u8], verdict: u32) -> Result<f64> {
    let clock = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let started = clock()?;
    let found = test_run(program, frame, REPEAT).0;
    ensure!(found == verdict, "a program gave the verdict {found}");
    let took = clock()?.saturating_sub(started);
    Ok(took.as_secs_f64() * 1e9 / f64::from(REPEAT))
}
