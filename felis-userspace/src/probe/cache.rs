//! Work that many probes have in common, done once while they are built.

use super::{jq_filter, tls};

#[derive(Default)]
pub struct BuildCache {
    pub tls: tls::TlsConfigs,
    pub jq: jq_filter::Compiler,
}
