//! The code that ships, on a fake clock: the engine and its order of effects, a reload's plan and
//! steps, the BGP and BFD state machines, and the state that a take-over hands on.
//!
//! A `history` is a random list of events. The `World` plays it against a model `node` and model
//! routers, and after each event compares what has happened with what the `Oracle` expects. `cargo
//! xtask mutants` lists the bugs that it would miss.
//!
//! `FELIS_HISTORIES=1000000` runs more histories, and `FELIS_SEED=n` starts from that seed.

mod evidence;
mod file;
mod history;
mod node;
mod oracle;
mod policy;
mod router;
mod routing;
mod wire;
mod world;

use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner},
};

use crate::world::World;

#[test]
fn the_promises_hold_in_every_history() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first: u64 = number("FELIS_SEED", 0);
    let histories = history::histories();

    for seed in first..first + number("FELIS_HISTORIES", 3000) {
        let mut runner = runner(seed);
        let history = histories.new_tree(&mut runner).unwrap();
        let outcome = runner.run_one(history, |events| {
            World::new().play(&events).map_err(TestCaseError::fail)
        });
        if let Err(failure) = outcome {
            panic!("seed {seed}: {failure}");
        }
    }
}

fn runner(seed: u64) -> TestRunner {
    let state = u128::from(seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new_with_rng(
        config,
        TestRng::from_seed(RngAlgorithm::XorShift, &state.to_le_bytes()),
    )
}
