//! Which Services may have the same address.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{namespace::namespace_of, protocol_ports::ProtocolPorts};

/// What a Service with `felis/share` says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddressSharing {
    pub key: String,
    /// Whether it has `externalTrafficPolicy: Local`.
    pub is_local: bool,
    pub selector: BTreeMap<String, String>,
}

/// All that decides whether a Service may share an address.
#[derive(Clone, Copy)]
pub struct SharingTerms<'a> {
    /// `NAMESPACE/NAME`.
    pub name: &'a str,
    pub sharing: Option<&'a AddressSharing>,
    pub ports: &'a [ProtocolPorts],
    pub annotation: Option<&'a str>,
}

/// Why two Services cannot share, the gravest first. The texts do not name the other, which may be
/// in another namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum SharingConflict {
    #[error("they do not have the same `felis/share`")]
    Key,
    #[error("both have the port {0}")]
    Port(ProtocolPorts),
    #[error("`externalTrafficPolicy: Local` needs both to have it, and to select the same pods")]
    Pods,
    #[error("they are in different namespaces; see kubernetes.share_across_namespaces")]
    Namespace,
    #[error("their `felis/vip` differ, and an address can follow only one")]
    Annotation,
}

impl SharingTerms<'_> {
    /// The gravest rule that this Service would break by joining those that have an address.
    pub fn conflict_with_any(
        self,
        holders: impl Iterator<Item = Self>,
        across_namespaces: bool,
    ) -> Option<SharingConflict> {
        holders
            .filter_map(|holder| self.conflict_with(holder, across_namespaces))
            .min()
    }

    fn conflict_with(self, other: Self, across_namespaces: bool) -> Option<SharingConflict> {
        let both = self.sharing.zip(other.sharing);
        let Some((ours, theirs)) = both.filter(|(ours, theirs)| ours.key == theirs.key) else {
            return Some(SharingConflict::Key);
        };
        let is_same_namespace = namespace_of(self.name) == namespace_of(other.name);
        // A node with the pods of only one would draw the other's traffic, and drop it.
        let has_same_pods = is_same_namespace && ours == theirs && !ours.selector.is_empty();
        let annotations = self.annotation.zip(other.annotation);
        if let Some(port) = self.ports.iter().find(|port| other.ports.contains(port)) {
            Some(SharingConflict::Port(*port))
        } else if (ours.is_local || theirs.is_local) && !has_same_pods {
            Some(SharingConflict::Pods)
        } else if !across_namespaces && !is_same_namespace {
            Some(SharingConflict::Namespace)
        } else if annotations.is_some_and(|(ours, theirs)| ours.trim() != theirs.trim()) {
            Some(SharingConflict::Annotation)
        } else {
            None
        }
    }
}
