//! The daemon's life from end to end: read the file, prepare, take over, start, serve.

use std::{
    io::{self, Write},
    sync::Arc,
};

use anyhow::Result;

use super::{
    last_good::LastGoodConfig,
    options::Options,
    pod::{Pod, init, readiness, stand_by},
    prepare::{self, InitialConfig},
    signals::Signals,
    take_over::{HandoverSocket, Predecessor, Successor},
};
use crate::{
    config::{InvalidConfig, Kubernetes, Loaded, Problem},
    host::{logging, memory, threads},
    probe::ProbeBuilder,
    reconcile::Generation,
    source::FileSource,
};

/// Runs until a signal or a successor. A file that cannot be used gives an `InvalidConfig`.
pub fn run(options: &Options) -> Result<()> {
    memory::fix_trim_threshold();
    let runtime = threads::runtime()?;
    if let Some(folder) = &options.pod_dir
        && !options.is_under_init
    {
        std::process::exit(runtime.block_on(init::run(folder))?);
    }
    let result = runtime.block_on(start_and_serve(options));
    logging::flush();
    // A task may be stuck in a file system.
    runtime.shutdown_background();
    result
}

async fn start_and_serve(options: &Options) -> Result<()> {
    // First of all, or a SIGHUP during start-up would be fatal.
    let mut signals = Signals::listen()?;
    let pod = options
        .pod_dir
        .as_deref()
        .map(Pod::open)
        .transpose()?
        .map(Arc::new);
    let mut turn = None;
    if let Some(pod) = &pod {
        let mut source = FileSource::new(options.path.clone(), options.format);
        let config = source.load(None, &mut |_| Ok(()))?.config;
        tokio::select! {
            held = stand_by::wait_for_turn(&config, pod.first_start) => turn = Some(held?),
            () = signals.until_stop(|| {}) => return Ok(()),
        }
    }

    let (initial, successor) = read_file(options)?;
    let mut prepared = Box::pin(prepare::prepare(
        options,
        initial,
        successor.as_ref(),
        pod.as_deref(),
    ))
    .await?;
    let mut inherited = match successor {
        Some(successor) => Some(prepared.take_over(successor, &signals)?),
        None => None,
    };

    // Any predecessor is gone now, so nothing may fail from here on.
    let baseline = inherited.as_mut().and_then(|state| state.baseline.take());
    let running = Box::pin(prepared.start(inherited, options)).await;
    if let Some(pod) = pod.clone() {
        pod.mark_as_serving();
        let baseline = if options.force { None } else { baseline };
        running
            .daemon
            .spawn(|daemon| readiness::watch(daemon, pod, baseline));
    }
    drop(turn);
    running.serve(&mut signals).await
}

/// Reads the configuration, looks for a predecessor, and starts the log.
fn read_file(options: &Options) -> Result<(InitialConfig, Option<Successor>)> {
    let mut source = FileSource::new(options.path.clone(), options.format);
    let mut builder = ProbeBuilder::default();
    let mut last_good = None;
    let (Loaded { config, warnings }, recording) =
        match source.load_and_record(None, &mut |check| builder.verify(check)) {
            Ok(loaded) => loaded,
            Err(invalid) => {
                let fallback = fall_back(options, &source, invalid, &mut builder)?;
                last_good = Some(fallback.view);
                (
                    Loaded {
                        config: fallback.config,
                        warnings: Vec::new(),
                    },
                    fallback.recording,
                )
            }
        };
    let wanted = Generation::new(config, &recording);
    let config = &wanted.config;
    if config
        .kubernetes
        .as_ref()
        .is_some_and(|section| section.node_name.is_none())
    {
        let problem = Problem {
            file: options.path.clone(),
            message: Kubernetes::NEEDS_NODE_NAME.into(),
            place: None,
        };
        return Err(InvalidConfig {
            errors: vec![problem],
            omitted: 0,
        }
        .into());
    }

    let mut successor = None;
    if options.take_over
        && let Some(predecessor) = Predecessor::find(&HandoverSocket::all_of(config))?
    {
        successor = Some(Successor::begin(predecessor, config, &recording)?);
    }

    // This starts the first thread, and the user must not change after that.
    let log_levels = logging::start(options.log_levels(config), config.logging.format)?;
    logging::abort_on_panic();
    for warning in &warnings {
        tracing::warn!("{warning}");
    }
    Ok((
        InitialConfig {
            source,
            wanted,
            builder,
            log_levels,
            last_good,
        },
        successor,
    ))
}

/// The last good configuration, if the flag asks for it. Otherwise the error is `invalid`.
fn fall_back(
    options: &Options,
    source: &FileSource,
    invalid: InvalidConfig,
    builder: &mut ProbeBuilder,
) -> Result<LastGoodConfig> {
    if !options.last_good {
        return Err(invalid.into());
    }
    let fallback = match LastGoodConfig::load(source, &invalid, builder) {
        Ok(Some(fallback)) => fallback,
        Ok(None) => {
            writeln!(
                io::stderr(),
                "warning: no last good configuration is stored"
            )?;
            return Err(invalid.into());
        }
        Err(error) => {
            writeln!(
                io::stderr(),
                "warning: no last good configuration: {error:#}"
            )?;
            return Err(invalid.into());
        }
    };
    // A daemon that runs carries on, and whoever restarts it must hear of the mistake.
    if options.take_over && Predecessor::find(&HandoverSocket::all_of(&fallback.config))?.is_some()
    {
        return Err(invalid.into());
    }
    Ok(fallback)
}
