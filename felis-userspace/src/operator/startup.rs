//! Starting the operator, and stopping it.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::{
    allocation::Rules,
    controller::Controller,
    lease::Candidate,
    servers::{self, ControllerStatus},
};
use crate::{
    api::Listener,
    config::OperatorConfig,
    host::{logging, socket::PortUse, threads},
    source::kubernetes,
    status::snapshot::hostname,
};

#[derive(Clone, Copy)]
pub struct Addresses {
    pub metrics: SocketAddr,
    pub probes: SocketAddr,
}

/// Runs until SIGTERM or SIGINT.
pub fn run(config: OperatorConfig, addresses: Addresses) -> Result<()> {
    let levels = logging::Levels {
        printed: config.logging.level,
        exported: None,
    };
    logging::start(levels, config.logging.format)?;
    logging::abort_on_panic();
    let result = threads::runtime()?.block_on(operate(config, addresses));
    logging::flush();
    result
}

async fn operate(config: OperatorConfig, addresses: Addresses) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // The file is read once. Without this, the signal that reloads a node would kill it.
    let _hangup = signal(SignalKind::hangup())?;

    let access = config.access;
    let client = kubernetes::connect(access.kubeconfig.as_deref()).await?;
    let status = Arc::new(ControllerStatus::default());
    let metrics = Listener::bind_tcp(addresses.metrics, PortUse::Sole, "--metrics-bind-address")?;
    let probes = Listener::bind_tcp(
        addresses.probes,
        PortUse::Sole,
        "--health-probe-bind-address",
    )?;
    tokio::spawn(servers::serve(metrics, servers::metrics(status.clone())));
    tokio::spawn(servers::serve(probes, servers::probes(status.clone())));

    let class = access.load_balancer_class;
    tracing::info!(
        version = crate::VERSION,
        class,
        "watching the Services of {}",
        access.namespaces
    );
    let mut candidate = Candidate::new(&client, class.as_deref(), &hostname());
    let rules = Rules {
        pools: config.pools,
        class,
        shares_across_namespaces: config.shares_across_namespaces,
    };
    let controller = Controller::new(
        client,
        access.namespaces,
        rules,
        status,
        candidate.term.subscribe(),
    );
    let (stop, stopped) = watch::channel(false);
    let controller = tokio::spawn(controller.run(stopped));

    tokio::select! {
        () = candidate.run() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    // No write of ours may land after the next leader has made its lists.
    stop.send_replace(true);
    controller.await?;
    if let Err(error) = candidate.give_up().await {
        tracing::warn!("cannot give up the Lease, which will run out: {error}");
    }
    Ok(())
}
