//! Whether the probes keep up with their intervals.

use std::{
    collections::VecDeque,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::sync::lock;

#[derive(Default)]
pub struct Pace {
    taken: AtomicU64,
    skipped: AtomicU64,
    /// The recent counts, oldest first.
    samples: Mutex<VecDeque<Turns>>,
}

#[derive(Clone, Copy)]
struct Turns {
    taken: u64,
    skipped: u64,
}

impl Pace {
    const SAMPLES: usize = 10;

    /// Counts a turn that a check has had, and the turns that it lost because felis was late.
    pub(super) fn count(&self, skipped: u64) {
        self.taken.fetch_add(1, Relaxed);
        self.skipped.fetch_add(skipped, Relaxed);
    }

    pub fn skipped(&self) -> u64 {
        self.skipped.load(Relaxed)
    }

    /// Takes a sample. Call it at a steady rate, which sets how far `ratio` looks back.
    pub fn sample(&self) {
        let mut samples = lock(&self.samples);
        if samples.len() == Self::SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Turns {
            taken: self.taken.load(Relaxed),
            skipped: self.skipped(),
        });
    }

    /// The share of recent turns that were taken.
    pub fn ratio(&self) -> f64 {
        let samples = lock(&self.samples);
        let Some((first, last)) = samples.front().zip(samples.back()) else {
            return 1.0;
        };
        match (last.taken - first.taken, last.skipped - first.skipped) {
            (_, 0) => 1.0,
            (taken, skipped) => taken as f64 / (taken + skipped) as f64,
        }
    }

    pub fn is_behind(&self) -> bool {
        self.ratio() < 0.9
    }
}
