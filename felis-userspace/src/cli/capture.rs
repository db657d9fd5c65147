//! `felis capture`. Packets go to standard output or a file, and all else to standard error.

use std::{
    fs::OpenOptions,
    io::{self, IsTerminal, Write},
    net::{IpAddr, SocketAddr},
    ops::ControlFlow,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use felis_ebpf::transport::Start;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    answer::UsageError,
    arguments,
    client::{self, Client},
    pcapng::Pcapng,
    table::printable,
};
use crate::{
    config::ProtocolPorts,
    dataplane::xdp::Headers,
    status::capture::{Event, Packet},
};

struct Capture<'a, W> {
    options: &'a arguments::Capture,
    out: W,
    /// The pcapng output. It is opened only once the daemon has agreed, so that a refusal
    /// overwrites nothing.
    file: Option<Pcapng<Box<dyn Write>>>,
    has_started: bool,
    shown: u64,
    skipped: u64,
    told_of_skipping: Option<Instant>,
}

pub fn run(options: &arguments::Capture, out: &mut impl Write) -> Result<()> {
    if options.write.as_deref() == Some(Path::new("-")) && io::stdout().is_terminal() {
        bail!(UsageError(
            "pcapng is not for a terminal; pipe it to `tcpdump -r -`, or name a file".into()
        ));
    }
    let client = Client::new(&options.daemon)?;
    let mut capture = Capture {
        options,
        out,
        file: None,
        has_started: false,
        shown: 0,
        skipped: 0,
        told_of_skipping: None,
    };
    let result = capture.follow(&client);
    if capture.has_started {
        tell(&format!(
            "{} captured, {} skipped",
            capture.shown, capture.skipped
        ));
    }
    result
}

impl<W: Write> Capture<'_, W> {
    fn follow(&mut self, client: &Client) -> Result<()> {
        let path = format!(
            "/api/v1/capture?dropped={}{}",
            self.options.dropped,
            client::choosing(&self.options.vips)
        );
        while client
            .follow(&path, interruption(), |data| self.take(data))?
            .is_continue()
        {
            client.ensure_there_is_more()?;
        }
        Ok(())
    }

    fn take(&mut self, data: &[u8]) -> Result<ControlFlow<()>> {
        match serde_json::from_slice(data).context("the reply is not felis's")? {
            Event::Started { blind_spot } => self.start(blind_spot.as_deref())?,
            Event::Packet(packet) => self.show(&packet)?,
        }
        let has_enough = self
            .options
            .count
            .is_some_and(|count| self.shown >= count.get());
        Ok(if has_enough {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    }

    fn start(&mut self, blind_spot: Option<&str>) -> Result<()> {
        if self.has_started {
            tell("capturing again after a restart; packets in between went unseen");
        } else {
            self.file = self.options.write.as_deref().map(create).transpose()?;
            self.has_started = true;
            tell("capturing; Ctrl-C ends it");
        }
        if let Some(blind_spot) = blind_spot {
            tell(&format!(
                "warning: packets may go unseen, because {blind_spot}"
            ));
        }
        Ok(())
    }

    fn show(&mut self, packet: &Packet) -> Result<()> {
        self.shown += 1;
        self.skipped += packet.skipped;
        let has_just_told = self
            .told_of_skipping
            .is_some_and(|at| at.elapsed() < Duration::from_secs(1));
        if packet.skipped > 0 && !has_just_told {
            self.told_of_skipping = Some(Instant::now());
            tell(&format!("sampling: {} skipped so far", self.skipped));
        }
        match &mut self.file {
            Some(file) => file.write(packet),
            None => Ok(writeln!(self.out, "{}", printable(&line(packet)))?),
        }
    }
}

fn tell(text: &str) {
    writeln!(io::stderr(), "{}", printable(text)).ok();
}

async fn interruption() {
    match [SignalKind::interrupt(), SignalKind::terminate()].map(signal) {
        [Ok(mut interrupt), Ok(mut terminate)] => {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        }
        _ => std::future::pending().await,
    }
}

fn create(path: &Path) -> Result<Pcapng<Box<dyn Write>>> {
    if path == Path::new("-") {
        return Pcapng::new(Box::new(io::stdout()));
    }
    let file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path);
    let file = file.with_context(|| format!("cannot write {}", path.display()))?;
    Pcapng::new(Box::new(io::BufWriter::new(file)))
}

fn line(packet: &Packet) -> String {
    let Packet {
        at,
        interface,
        vip,
        verdict,
        reason,
        length,
        frame,
        ..
    } = packet;
    let headers = Headers::of(&frame.0).map_or("unreadable".into(), |headers| describe(&headers));
    format!("{at:.6}  {interface}  {vip}  {verdict} {reason}  {headers}  {length} bytes")
}

fn describe(headers: &Headers) -> String {
    let Headers {
        service, transport, ..
    } = headers;
    let end = |address: IpAddr, port: Option<u16>| {
        port.map_or(address.to_string(), |port| {
            SocketAddr::new(address, port).to_string()
        })
    };
    let source = end(headers.source, headers.source_port);
    let destination = end(
        headers.destination,
        headers.source_port.map(|_| service.first_port),
    );
    let detail = match (transport.start, transport.icmp_type()) {
        (Start::LaterFragment, _) => " fragment".into(),
        (Start::Hidden, _) => " header not found".into(),
        (_, Some(kind)) => format!(" type {kind}"),
        (_, None) => String::new(),
    };
    format!(
        "{} {source} > {destination}{detail}",
        ProtocolPorts::whole(service.protocol)
    )
}
