//! The commands that talk to Kubernetes themselves: `felis operator`, and `felis check`.

use std::{io::Write, sync::Arc, time::Duration};

use anyhow::{Result, bail};

use super::arguments;
use crate::{
    config::{Check, Config, Expression, Kubernetes, Namespaces, ServiceSpec},
    engine::ClusterState,
    host::{SharedNetwork, threads},
    operator,
    probe::ProbeBuilder,
    reconcile::{Generation, WantedServices},
    source::{
        FileSource, WatchHealth,
        kubernetes::{self, Follower},
    },
};

pub fn operate(options: arguments::Operator) -> Result<()> {
    let mut source = FileSource::new(options.file.config, options.file.config_format);
    let mut config = source.load_for_operator()?;
    if !options.namespaces.is_empty() {
        config.access.namespaces = Namespaces::of(options.namespaces);
    }
    let listen = operator::Addresses {
        metrics: options.metrics_bind_address,
        probes: options.health_probe_bind_address,
    };
    operator::run(config, listen)
}

/// Adds the Services, as a daemon on this node would have them now.
pub fn with_services(file: Config, builder: &mut ProbeBuilder) -> Result<Config> {
    let Some(section) = &file.kubernetes else {
        return Ok(file);
    };
    let (specs, cluster) = threads::runtime()?.block_on(list_services(section))?;
    let file = Generation::of_file(Arc::new(file), None);
    let merged = WantedServices::new(specs)
        .merge_with(&file, None, usize::MAX, &mut |check| builder.verify(check));
    for refusal in &merged.refusals {
        writeln!(std::io::stderr(), "warning: {refusal}")?;
    }
    let mut config = Arc::unwrap_or_clone(merged.generation.config);
    for (name, endpoint_state) in &cluster.endpoint_states {
        let Some(vip) = config.vips.get_mut(name).filter(|vip| vip.is_service) else {
            continue;
        };
        let targets = endpoint_state.targets.as_deref().unwrap_or_default();
        let aim = |check: &Arc<Check>| {
            if check.follows_endpoints {
                check.at(targets).map(Arc::new)
            } else {
                Ok(check.clone())
            }
        };
        let vip = Arc::make_mut(vip);
        match vip.checks.iter().map(aim).collect() {
            Ok(checks) => vip.checks = checks,
            Err(reason) => {
                writeln!(std::io::stderr(), "warning: {name} is not probed: {reason}")?;
                vip.checks.clear();
                vip.checks_policy = Expression::NEVER;
                vip.policy.withdraw_unless = None;
            }
        }
    }
    Ok(config)
}

async fn list_services(section: &Kubernetes) -> Result<(Vec<Arc<ServiceSpec>>, ClusterState)> {
    const LIST_TIMEOUT: Duration = Duration::from_secs(30);
    if section.node_name.is_none() {
        bail!("checking Services needs `kubernetes.node_name`");
    }
    let client = kubernetes::connect(section.access.kubeconfig.as_deref()).await?;
    let network = SharedNetwork::snapshot().await?;
    let watch_health = Arc::new(WatchHealth::default());
    let is_host_address = move |address| network.read(|network| network.is_local(address));
    let mut follower = Follower::start(
        &client,
        section,
        None,
        &watch_health,
        ClusterState::default(),
        is_host_address,
    );

    let deadline = tokio::time::Instant::now() + LIST_TIMEOUT;
    while tokio::time::Instant::now() < deadline {
        if let Some(error) = watch_health.error() {
            bail!(error);
        }
        let next = tokio::time::timeout(Duration::from_millis(100), follower.next()).await;
        let specs = next.ok().and_then(|decisions| decisions.services);
        if let Some(specs) = specs.filter(|specs| !specs.iter().any(|spec| spec.awaits_a_secret()))
        {
            return Ok((specs, follower.told().clone()));
        }
    }
    bail!("the API server has not given the Services and their Secrets in {LIST_TIMEOUT:?}")
}
