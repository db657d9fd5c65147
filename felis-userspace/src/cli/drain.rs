//! `felis drain` and `felis undrain`.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{answer::Answer, arguments, client::Client, table::printable};
use crate::{
    engine::Drains,
    status::view::{DrainRequest, TrafficSample},
    text::{quantity, some_of},
};

/// The routes of the VIPs' locks or, with none, of the node's.
fn paths(vips: &[String]) -> Vec<String> {
    let each = vips.iter().map(|vip| {
        format!(
            "/api/v1/vips/{}/drain",
            utf8_percent_encode(vip, NON_ALPHANUMERIC)
        )
    });
    if vips.is_empty() {
        vec!["/api/v1/drain".into()]
    } else {
        each.collect()
    }
}

fn subject(vips: &[String]) -> String {
    if vips.is_empty() {
        "the node".into()
    } else {
        printable(&some_of(vips))
    }
}

pub fn drain(options: &arguments::Drain, out: &mut impl Write) -> Result<Answer> {
    let client = Client::new(&options.daemon)?;
    // A mistyped name should not leave the others half done.
    let known: TrafficSample = client.get("/api/v1/traffic")?;
    if let Some(unknown) = options
        .vips
        .iter()
        .find(|name| known.vips.iter().all(|vip| *vip.name != ***name))
    {
        bail!(
            "there is no VIP named `{}`; nothing was drained",
            printable(unknown)
        );
    }

    let request = serde_json::to_vec(&DrainRequest {
        withdraw: options.withdraw,
        reason: options.reason.clone(),
    })?;
    for path in paths(&options.vips) {
        client.json::<Drains>(Method::PUT, &path, Some(request.clone()))?;
    }

    let how = if options.withdraw {
        "withdrawn"
    } else {
        "at lower priority"
    };
    writeln!(
        out,
        "drained {}: its routes are {how} until `felis undrain`",
        subject(&options.vips)
    )?;
    if options.wait {
        wait(&client, options, out)
    } else {
        Ok(Answer::Yes)
    }
}

struct PacketCount {
    uptime_seconds: f64,
    packets: u64,
}

impl PacketCount {
    /// Counts dropped packets too: while they come, a router still sends traffic here.
    fn read(client: &Client, vips: &[String]) -> Result<Self> {
        let sample: TrafficSample = client.get("/api/v1/traffic")?;
        ensure!(
            sample.counting,
            "cannot wait for the traffic, because the filter is not attached; the drain stays"
        );
        let drained = sample
            .vips
            .iter()
            .filter(|vip| vips.is_empty() || vips.iter().any(|name| **name == *vip.name));
        let packets = drained.map(|vip| vip.traffic.passed_packets + vip.traffic.dropped_packets);
        Ok(Self {
            uptime_seconds: sample.uptime_seconds,
            packets: packets.sum(),
        })
    }

    /// `None` if the counters went back, through a reload or a restart.
    fn rate_since(&self, before: &Self) -> Option<f64> {
        let packets = self.packets.checked_sub(before.packets)?;
        let seconds = self.uptime_seconds - before.uptime_seconds;
        (seconds > 0.0).then(|| packets as f64 / seconds)
    }
}
fn wait(client: &Client, options: &arguments::Drain, out: &mut impl Write) -> Result<Answer> {
    /// One quiet second could be a lull.
    const QUIET_SECONDS: u32 = 2;
    let deadline = Instant::now() + options.timeout;
    let mut before = PacketCount::read(client, &options.vips)?;
    let mut quiet = 0;
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let now = PacketCount::read(client, &options.vips)?;
        let rate = now.rate_since(&before);
        before = now;
        let Some(rate) = rate else { continue };
        writeln!(out, "  {} packets/s", quantity(rate))?;
        quiet = if rate <= options.threshold.into() {
            quiet + 1
        } else {
            0
        };
        if quiet == QUIET_SECONDS {
            writeln!(out, "the traffic has stopped")?;
            return Ok(Answer::Yes);
        } else if quiet == 0 && Instant::now() >= deadline {
            let advice = if options.withdraw {
                ""
            } else {
                "; if no other node announces it, only --withdraw will stop it"
            };
            bail!(
                "{} packets/s still arrive after {:?}, and the drain stays{advice}",
                quantity(rate),
                options.timeout
            );
        }
    }
}

pub fn undrain(client: &Client, vips: &[String], out: &mut impl Write) -> Result<()> {
    let mut left = Drains::default();
    for path in paths(vips) {
        left = client.json(Method::DELETE, &path, None)?;
    }
    writeln!(out, "undrained {}", subject(vips))?;
    if left.node.is_some() {
        writeln!(
            out,
            "the whole node is still drained; `felis undrain` lifts that"
        )?;
    }

    if !left.vips.is_empty() {
        writeln!(
            out,
            "still drained by name: {}",
            printable(&some_of(left.vips.keys()))
        )?;
    }
    Ok(())
}
