//! `--pod-dir`: felis as the pod of a `DaemonSet`.
//!
//! In a rolling update a new pod starts beside the old one, and takes over. Kubernetes goes on to
//! the next node when the new pod is Ready, but also as soon as the old one is not. So `init` keeps
//! the old container running after it has handed over, to `stand_by`, and a pod that has been Ready
//! stays so. `readiness` decides when a new one first is. The two pods share the node's ports and
//! paths, and only the [`Pod`]'s folder tells them apart.

mod folder;
pub(super) mod init;
pub(super) mod readiness;
pub(super) mod stand_by;

pub use self::folder::Pod;
