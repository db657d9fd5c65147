//! The chart and the image, on real kubelets. `cargo xtask kube` installs those, and runs these
//! tests. A cluster is slow to start, so each test has several steps.

mod chart;
mod cluster;
mod connections;
mod hosts;
mod nodes;
mod operator;
mod pools;
mod upgrades;
mod workload;
