//! What has failed in the running daemon and is being tried again. Status shows each meanwhile.

use std::{collections::BTreeMap, fmt, sync::Mutex, time::Duration};

use anyhow::Result;

use crate::sync::lock;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    FilterTable,
    PinnedMaps,
    ManagedAddresses,
    DiscardRoutes,
    DrainFile,
    Blocks,
    BlockFile,
    UnreadBlocks,
    LastGoodFile,
    DefaultRoutes,
    ConnectionList,
    Linger,
    PodFolder,
    /// A listening socket, by its address.
    Listener(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FilterTable => f.write_str("the filter's table is out of date"),
            Self::PinnedMaps => f.write_str("the pinned maps are out of date"),
            Self::ManagedAddresses => f.write_str("the managed addresses are out of date"),
            Self::DiscardRoutes => f.write_str("packets to a prefix's unused addresses may loop"),
            Self::LastGoodFile => f.write_str("the last good configuration is out of date"),
            Self::DrainFile => f.write_str("the drains would not survive a reboot"),
            Self::Blocks => f.write_str("the filter's blocks are out of date"),
            Self::BlockFile => f.write_str("the blocks would not survive a reboot"),
            Self::UnreadBlocks => f.write_str("the stored blocks are not in force"),
            Self::DefaultRoutes => f.write_str("the host's default routes are not known"),
            Self::ConnectionList => f.write_str("idle connections may not be kept"),
            Self::Linger => f.write_str("a crash would reset the relayed connections"),
            Self::PodFolder => f.write_str("the pod's readiness is out of date"),
            Self::Listener(address) => write!(f, "nothing listens on {address}"),
        }
    }
}

/// Each fault with its latest error.
#[derive(Default)]
pub struct Faults(Mutex<BTreeMap<Fault, String>>);

impl Faults {
    pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);

    /// Notes the result of an attempt, and logs it if it is news.
    pub fn note<T>(&self, fault: &Fault, result: &Result<T>) {
        match result {
            Err(error) => {
                let error = format!("{error:#}");
                if lock(&self.0).insert(fault.clone(), error.clone()).as_ref() != Some(&error) {
                    tracing::error!("{fault}: {error}; felis keeps trying");
                }
            }
            Ok(_) if lock(&self.0).remove(fault).is_some() => {
                tracing::info!("no longer true: {fault}");
            }
            Ok(_) => {}
        }
    }

    /// Repeats `attempt` until it succeeds.
    pub async fn retry<T, F>(&self, fault: Fault, mut attempt: impl FnMut() -> F) -> T
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            let result = attempt().await;
            self.note(&fault, &result);
            if let Ok(value) = result {
                return value;
            }
            tokio::time::sleep(Self::RETRY_INTERVAL).await;
        }
    }

    pub fn has(&self, fault: &Fault) -> bool {
        lock(&self.0).contains_key(fault)
    }

    pub fn all(&self) -> BTreeMap<Fault, String> {
        lock(&self.0).clone()
    }
}
