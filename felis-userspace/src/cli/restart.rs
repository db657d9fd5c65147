//! `felis restart`.

use std::{
    io::{self, Write},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};

use super::{
    answer::{Answer, UsageError},
    arguments,
    client::Client,
    config_file,
    restart_job::{self, Failure},
    restart_trial,
    table::printable,
};
use crate::{
    config::{Config, Loaded, XdpMode},
    daemon::{HandoverSocket, Predecessor},
    dataplane::cards_reset_by_take_over,
    host::{Channel, SharedNetwork, privileges, threads},
    reconcile::Plan,
    routing::NeighborChange,
    status::view::{EventKind, EventList, Status},
    text::some_of,
};

const BRIEF_STATUS: &str = "/status?limit=0";

pub fn run(options: &arguments::Restart, out: &mut impl Write) -> Result<Answer> {
    let client = &Client::urgent(&options.daemon)?;
    let Some(socket) = client.socket() else {
        bail!(UsageError(
            "a restart is for this host's own daemon; use --socket or --config".into()
        ));
    };
    let before: Status = client.get(BRIEF_STATUS)?;
    let sockets = Vec::from_iter(HandoverSocket::of_socket(socket));
    let predecessor = Predecessor::find(&sockets)?.context(Predecessor::CANNOT_HAND_OVER)?;
    let resetting = some_of(resetting_cards(&before)?);
    if options.dry_run {
        let wanted = forecast(&predecessor, out)?;
        if !resetting.is_empty() {
            writeln!(
                out,
                "  the driver RESETS the link of {}, so drain the node first",
                printable(&resetting)
            )?;
        }
        drop(predecessor);
        if options.safe {
            privileges::become_owner_of(&wanted.paths.state_dir)?;
            restart_trial::run(client, &wanted)?;
        }
        return Ok(Answer::Yes);
    }

    let is_drained = before.drains.node.is_some()
        || before
            .kubernetes
            .as_ref()
            .is_some_and(|cluster| cluster.cordoned);
    ensure!(
        resetting.is_empty() || is_drained || options.force,
        "a restart would reset the link of {}. Nothing has changed; \
         run `felis drain --wait` first, or add --force",
        printable(&resetting)
    );

    let unit = predecessor.offer.unit.clone().context(
        "systemd does not run this felis; start `felis run --take-over` beside it, with its flags",
    )?;
    let user = predecessor.credentials.uid();
    drop(predecessor);
    let last_event = client
        .get::<EventList>("/api/v1/events")?
        .events
        .last()
        .map_or(0, |event| event.id);

    if let Some(failure) = have_successor_started(&unit, &sockets[0], user, options.safe)? {
        write!(io::stderr(), "{}", failure.message)?;
        writeln!(out, "not restarted")?;
        return Ok(if failure.exit_status == Some(2) {
            Answer::BadFile
        } else {
            Answer::No
        });
    }
    report(client, &before, last_event, out)
}

/// The cards whose links a change of program would reset.
fn resetting_cards(status: &Status) -> Result<Vec<String>> {
    let network = threads::runtime()?.block_on(SharedNetwork::snapshot())?;
    let native = status
        .interfaces
        .iter()
        .filter(|interface| interface.attached && interface.mode == XdpMode::Native.as_str());
    Ok(network.read(|network| {
        let links = native.filter_map(|interface| network.link(&interface.name));
        links
            .flat_map(|link| cards_reset_by_take_over(link, network))
            .collect()
    }))
}

fn have_successor_started(
    unit: &str,
    socket: &HandoverSocket,
    user: u32,
    is_safe: bool,
) -> Result<Option<Failure>> {
    let listen = |name: String| Channel::listen(&name).context("another restart is under way");
    let listener = listen(restart_job::meeting_point(socket))?;
    let _request_for_trial = is_safe
        .then(|| listen(restart_job::trial_request(socket)))
        .transpose()?;

    let systemctl = Command::new("systemctl")
        .args(["reload", "--", unit])
        .output()
        .context("cannot run systemctl")?;

    while let Ok(job) = Channel::accept(&listener) {
        if job.peer()?.uid() == user
            && let Ok(message) = job.receive(Instant::now())
        {
            return Ok(message.body.read()?);
        }
    }
    let complaint = String::from_utf8_lossy(&systemctl.stderr);
    ensure!(
        systemctl.status.success(),
        "systemctl: {}",
        complaint.trim()
    );
    bail!("{unit} was only reloaded; try again, and see that its ExecReload= is `felis reload`")
}

fn report(
    client: &Client,
    before: &Status,
    last_event: u64,
    out: &mut impl Write,
) -> Result<Answer> {
    let after: Status = client.get(BRIEF_STATUS)?;
    ensure!(
        after
            .started_at
            .duration_since(before.started_at)
            .abs()
            .as_secs()
            == 0,
        "the take-over broke off, and the service has started afresh; see its journal"
    );
    ensure!(
        after.take_overs > before.take_overs,
        "the successor was killed, and the old daemon runs on"
    );

    let events = client
        .get::<EventList>(&format!("/api/v1/events?after={last_event}"))?
        .events;
    for event in events
        .iter()
        .filter(|event| event.kind == EventKind::TakeOver)
    {
        let subject = event
            .subject
            .as_ref()
            .map(|name| format!("neighbor {name}: "))
            .unwrap_or_default();
        writeln!(out, "{}", printable(&format!("{subject}{}", event.message)))?;
    }
    writeln!(out, "restarted: generation {}", after.config.generation)?;
    Ok(after
        .config
        .last_reload
        .is_none_or(|reload| reload.outcome.is_success())
        .into())
}

/// Prints what a restart would do, and returns the configuration that it would run.
fn forecast(predecessor: &Predecessor, out: &mut impl Write) -> Result<Config> {
    let recording = predecessor.latest_recording()?;
    let Loaded {
        config: new,
        warnings,
    } = restart_trial::load_again(&recording)?;
    config_file::print_warnings(&warnings)?;
    let old = recording.replay(Some(&new))?;
    let interfaces = predecessor.offer.interfaces.clone().unwrap_or_default();
    if new.xdp.enabled {
        interfaces.ensure_mode_is_possible(&new.xdp)?;
    }

    writeln!(
        out,
        "dry run: nothing has changed, and a restart would do this"
    )?;
    let mut lines = vec![format!(
        "{} takes over from {}",
        crate::VERSION,
        predecessor.version
    )];
    for change in NeighborChange::of_each(&old, &new, &predecessor.offer.sessions) {
        lines.push(format!("neighbor {}: {change}", change.name()));
    }
    if new.xdp.enabled && interfaces.must_change_mode(new.xdp.mode) {
        lines.push("the filter is ATTACHED AFRESH in another mode, which may reset a link".into());
    }
    lines.extend(differences(&old, &new));
    for line in lines {
        writeln!(out, "  {}", printable(&line))?;
    }
    Ok(new)
}

fn differences(old: &Config, new: &Config) -> impl Iterator<Item = String> {
    let plan = Plan::between(&old.vips, &new.vips);
    let lists = [
        ("sections that change", some_of(old.fixed_differences(new))),
        (
            "VIPs added",
            some_of(plan.added.iter().map(|vip| &vip.name)),
        ),
        (
            "VIPs REMOVED",
            some_of(plan.removed.iter().map(|vip| &vip.name)),
        ),
        (
            "VIPs changed",
            some_of(plan.changed.iter().map(|change| &change.new.name)),
        ),
    ];
    lists
        .into_iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(what, names)| format!("{what}: {names}"))
}
