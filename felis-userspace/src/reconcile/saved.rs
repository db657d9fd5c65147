//! The `History`, as a successor is handed it. The files come beside it, each as a `Recording`.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    history::{Generation, History, Origin},
    merge::WantedServices,
};
use crate::{
    config::{
        AddressSharing, Annotation, ClusterIps, Config, Name, ProbeTarget, ProbeTargets,
        ProtocolPorts, SecretValues, ServiceSpec, Vips,
    },
    engine::{Definitions, PublishedVips},
    host::MemoryFile,
    source::Recording,
};

/// For each generation, the Services that are VIPs in it.
pub type SavedServices = Vec<Vec<SavedService>>;

#[derive(Serialize, Deserialize)]
pub struct SavedService {
    name: Name,
    created: Timestamp,
    addresses: Vec<IpAddr>,
    #[serde(default)]
    ports: Vec<ProtocolPorts>,
    sharing: Option<Arc<AddressSharing>>,
    annotation: Option<SavedAnnotation>,
    targets: SavedTargets,
}

#[derive(Serialize, Deserialize)]
struct SavedAnnotation {
    text: Arc<str>,
    secrets: SecretValues,
}

#[derive(Serialize, Deserialize)]
struct SavedTargets {
    /// Where a check with no `host` goes.
    #[serde(rename = "usual")]
    defaults: Vec<IpAddr>,
    cluster_ips: Vec<IpAddr>,
    service_ports: Vec<u16>,
    /// The endpoints on the host's network, and the ports that may be probed there.
    on_host: Vec<IpAddr>,
    endpoint_ports: Vec<u16>,
}

impl SavedService {
    fn of(spec: &ServiceSpec, targets: &[ProbeTarget]) -> Self {
        let ServiceSpec {
            name,
            created,
            addresses,
            ports,
            sharing,
            annotation,
            cluster_ips,
        } = spec;
        let on_host = targets.iter().filter(|target| {
            target.allowed_ports.is_some() && !cluster_ips.addresses.contains(&target.address)
        });
        Self {
            name: name.clone(),
            created: *created,
            addresses: addresses.clone(),
            ports: ports.clone(),
            sharing: sharing.clone(),
            annotation: annotation
                .as_deref()
                .map(|Annotation { text, secrets }| SavedAnnotation {
                    text: text.clone(),
                    secrets: secrets.clone(),
                }),
            targets: SavedTargets {
                defaults: targets.iter().map(|target| target.address).collect(),
                cluster_ips: cluster_ips.addresses.clone(),
                service_ports: cluster_ips.ports.clone(),
                on_host: on_host.clone().map(|target| target.address).collect(),
                endpoint_ports: on_host
                    .take(1)
                    .filter_map(|target| target.allowed_ports.clone())
                    .flatten()
                    .collect(),
            },
        }
    }

    fn spec(&self) -> Arc<ServiceSpec> {
        let targets = &self.targets;
        let annotation = self.annotation.as_ref().map(|saved| Annotation {
            text: saved.text.clone(),
            secrets: saved.secrets.clone(),
        });
        Arc::new(ServiceSpec {
            name: self.name.clone(),
            created: self.created,
            addresses: self.addresses.clone(),
            ports: self.ports.clone(),
            sharing: self.sharing.clone(),
            annotation: annotation.map(Arc::new),
            cluster_ips: ClusterIps {
                addresses: targets.cluster_ips.clone(),
                ports: targets.service_ports.clone(),
                are_default_target: targets
                    .defaults
                    .iter()
                    .any(|one| targets.cluster_ips.contains(one) || self.addresses.contains(one)),
            },
        })
    }

    fn probe_targets(&self) -> Option<(Name, ProbeTargets)> {
        let saved = &self.targets;
        let targets = saved.defaults.iter().map(|&address| {
            let allowed_ports = if saved.cluster_ips.contains(&address) {
                Some(saved.service_ports.clone())
            } else {
                saved
                    .on_host
                    .contains(&address)
                    .then(|| saved.endpoint_ports.clone())
            };
            ProbeTarget {
                address,
                allowed_ports,
            }
        });
        (!saved.defaults.is_empty()).then(|| (self.name.clone(), targets.collect()))
    }
}

/// What a predecessor runs, read again by this build's parser.
pub struct InheritedHistory {
    pub history: History,
    pub running: Arc<Config>,
    /// The definitions that govern the VIPs whose latest is in shadow.
    governing: Vips,
    targets: BTreeMap<Name, ProbeTargets>,
}

impl History {
    pub fn save_services(&self, published: &PublishedVips) -> SavedServices {
        let save = |spec: &Arc<ServiceSpec>| {
            let targets = published
                .get(&spec.name)
                .and_then(|vip| vip.endpoint_state.as_ref()?.targets.clone());
            SavedService::of(spec, targets.as_deref().unwrap_or_default())
        };
        let generations = self.0.iter();
        generations
            .map(|generation| generation.services.values().map(save).collect())
            .collect()
    }
}

impl InheritedHistory {
    /// Reads a predecessor's generations again. `wanted` is this daemon's own configuration, which
    /// was read from `recording`.
    pub fn restore(
        files: &[Arc<MemoryFile>],
        services: &SavedServices,
        origins: &BTreeMap<Name, Origin>,
        wanted: &Arc<Config>,
        recording: &Recording,
    ) -> Result<Self> {
        const UNREADABLE: &str = "cannot read the configuration that runs";
        let mut history = History::default();
        for (position, file) in files.iter().enumerate() {
            let past: Recording = file.read()?;
            let config = if past == *recording {
                wanted.clone()
            } else {
                // It is not the operator's file that is wrong, so this is no `InvalidConfig`.
                let config = past.replay(Some(wanted));
                Arc::new(config.map_err(|error| anyhow!("{UNREADABLE}: {error}"))?)
            };
            let specs = services
                .get(position)
                .into_iter()
                .flatten()
                .map(SavedService::spec);
            let merged = WantedServices::new(specs.collect()).merge_with(
                &Generation::of_file(config, Some(file.clone())),
                history.0.last(),
                usize::MAX,
                &mut |_| Ok(()),
            );
            if let Some(refusal) = merged.refusals.first() {
                bail!("{UNREADABLE}: {refusal}");
            }
            history.0.push(merged.generation);
        }

        let mut governing = Vips::new();
        for (name, origin) in origins {
            let past = history.0.get(origin.generation);
            let definition = past.and_then(|past| past.config.vips.get(&origin.name));
            governing.insert(
                name.clone(),
                definition.context("a definition is missing")?.clone(),
            );
        }
        let latest = services.last().into_iter().flatten();
        Ok(Self {
            running: history.running().context("the offer is not whole")?.clone(),
            history,
            governing,
            targets: latest.filter_map(SavedService::probe_targets).collect(),
        })
    }

    pub fn definitions(&self) -> Definitions<'_> {
        Definitions {
            latest: &self.running.vips,
            governing: &self.governing,
            targets: &self.targets,
        }
    }
}
