//! `felis events`.

use std::{
    collections::{HashSet, VecDeque},
    future::pending,
    io::{self, Write},
    ops::ControlFlow,
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;

use super::{
    arguments::{self, Format},
    client::Client,
    table::printable,
};
use crate::{
    status::view::{Event, EventList},
    text::count,
};

const PATH: &str = "/api/v1/events";

pub fn run(options: &arguments::Events, out: &mut impl Write) -> Result<()> {
    let client = Client::new(&options.daemon)?;
    let list: EventList = client.get(PATH)?;
    let since = options
        .since
        .map(|since| since.before(list.now.unwrap_or_else(Timestamp::now)));
    let is_wanted = |event: &Event| since.is_none_or(|since| event.at >= since);
    if let Some(oldest) = list.events.first().filter(|oldest| oldest.id > 1)
        && since.is_some_and(|since| since < oldest.at)
    {
        warn(&format!(
            "events from before {:.3} are no longer kept",
            oldest.at
        ));
    }

    let mut seen = ShownEvents::default();
    for event in &list.events {
        seen.add(event);
        if !options.new && is_wanted(event) {
            print(event, options.format, out)?;
        }
    }
    if !options.follow && !options.new {
        return Ok(());
    }
    follow(&client, seen, |event| {
        if is_wanted(event) {
            print(event, options.format, out)
        } else {
            Ok(())
        }
    })
}

pub fn print(event: &Event, format: Format, out: &mut impl Write) -> Result<()> {
    let subject = event.subject.as_ref().map(|subject| format!("{subject}: "));
    let line = match format {
        Format::Json => serde_json::to_string(event)?,
        Format::Text => printable(&format!(
            "{:.3}  {:10}  {}{}",
            event.at,
            event.kind,
            subject.unwrap_or_default(),
            event.message
        )),
    };
    Ok(writeln!(out, "{line}")?)
}

fn warn(message: &str) {
    writeln!(io::stderr(), "warning: {message}").ok();
}

/// Prints events as they come. Each stream starts from all that the daemon keeps: after a restart,
/// an ID is another event's.
fn follow(
    client: &Client,
    mut seen: ShownEvents,
    mut show: impl FnMut(&Event) -> Result<()>,
) -> Result<()> {
    let mut is_away = false;
    loop {
        let mut cannot_show = None;
        let ended = client.follow(PATH, pending(), |data| {
            is_away = false;
            let event: Event = serde_json::from_slice(data)?;
            if seen.has(&event) {
                return Ok(ControlFlow::Continue(()));
            }
            if let Some(gap) = seen.gap_before(&event) {
                warn(&gap);
            }
            seen.add(&event);
            cannot_show = show(&event).err();
            Ok(if cannot_show.is_some() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        });
        if let Some(error) = cannot_show {
            return Err(error);
        }
        if let Err(error) = ended
            && !std::mem::replace(&mut is_away, true)
        {
            warn(&format!("waiting for felis to come back: {error:#}"));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// The latest events that have been shown. It holds more of them than a daemon keeps.
#[derive(Default)]
struct ShownEvents {
    in_order: VecDeque<(u64, Timestamp)>,
    all: HashSet<(u64, Timestamp)>,
}

impl ShownEvents {
    fn has(&self, event: &Event) -> bool {
        self.all.contains(&(event.id, event.at))
    }

    fn add(&mut self, event: &Event) {
        const KEPT: usize = 4096;
        self.in_order.push_back((event.id, event.at));
        self.all.insert((event.id, event.at));
        if self.in_order.len() > KEPT
            && let Some(oldest) = self.in_order.pop_front()
        {
            self.all.remove(&oldest);
        }
    }

    /// What may be missing before an event that is new.
    fn gap_before(&self, event: &Event) -> Option<String> {
        let last = self.in_order.back().map_or(0, |(id, _)| *id);
        if event.id > last + 1 {
            let missing = usize::try_from(event.id - last - 1).unwrap_or(usize::MAX);
            Some(format!(
                "{} went by too fast to be shown",
                count(missing, "event")
            ))
        } else if event.id <= last {
            Some("felis has started again; the last events before that may be missing".into())
        } else {
            None
        }
    }
}
