//! The real engine and the real BGP and BFD state machines, against model routers and a model filter, on a fake clock.
//!
//! `FELIS_HISTORIES=1000000` runs more histories, and `FELIS_SEED=n` starts from that seed.

mod history;
mod oracle;
mod router;
mod world;

use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner},
};

use crate::world::{Bug, World};

/// The first failure, with its seed and its history shrunk.
fn search(seeds: std::ops::Range<u64>, bug: Option<Bug>) -> Option<String> {
    let histories = history::histories();
    let mut seeds = seeds.into_iter();
    seeds.find_map(|seed| {
        let state = u128::from(seed + 1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)
            .to_le_bytes();
        let config = Config {
            failure_persistence: None,
            ..Config::default()
        };
        let mut runner =
            TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::XorShift, &state));
        let history = histories.new_tree(&mut runner).unwrap();
        let outcome = runner.run_one(history, |steps| {
            World::new(bug).live(&steps).map_err(TestCaseError::fail)
        });
        outcome
            .err()
            .map(|failure| format!("seed {seed}: {failure}"))
    })
}

#[test]
fn the_promises_hold_in_every_history() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("FELIS_SEED", 0);
    if let Some(failure) = search(first..first + number("FELIS_HISTORIES", 3000), None) {
        panic!("{failure}");
    }
}

#[test]
fn each_invariant_catches_a_planted_bug() {
    for (bug, complaint) in [
        (Bug::CountsResultsTwice, "has not earned"),
        (
            Bug::NeverOpensTheFilter,
            "is dropped while it is wanted announced",
        ),
        (Bug::SendsEverythingAgain, "an UPDATE changed nothing"),
        (Bug::LosesWithdrawals, "does not hold what the engine wants"),
    ] {
        let failure = search(0..500, Some(bug)).unwrap_or_else(|| panic!("{bug:?} went unnoticed"));
        assert!(failure.contains(complaint), "{bug:?}: {failure}");
    }
}
