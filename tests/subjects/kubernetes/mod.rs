//! felis on Kubernetes' own binaries, under the chart's RBAC. `cargo xtask kube` installs those,
//! and runs these tests. A control plane is slow to start, so each test has several steps.

mod cluster;
mod container;
mod nodes;
mod operator;
