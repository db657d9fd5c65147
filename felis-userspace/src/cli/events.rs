//! `felis events`.

use std::io::Write;

use anyhow::Result;

use super::{arguments::Format, client::Client, table::printable};
use crate::status::view::{Event, EventList};

pub fn run(client: &Client, follow: bool, format: Format, out: &mut impl Write) -> Result<()> {
    const PATH: &str = "/api/v1/events";
    let mut print = |event: &Event| {
        let subject = event
            .subject
            .as_ref()
            .map(|subject| format!("{subject}: "))
            .unwrap_or_default();
        let line = match format {
            Format::Json => serde_json::to_string(event)?,
            Format::Text => printable(&format!(
                "{:.3}  {:10}  {subject}{}",
                event.at, event.kind, event.message
            )),
        };
        Ok(writeln!(out, "{line}")?)
    };

    if follow {
        client.follow(PATH, |data| print(&serde_json::from_slice(data)?))
    } else {
        client
            .get::<EventList>(PATH)?
            .events
            .iter()
            .try_for_each(print)
    }
}
