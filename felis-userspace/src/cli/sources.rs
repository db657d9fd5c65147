//! `felis top --sources`.

use std::{
    io::{self, IsTerminal, Write},
    sync::mpsc,
    time::Duration,
};

use anyhow::Result;
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event},
    layout::{Constraint, Layout},
    style::Stylize,
    text::{Line, Text},
    widgets::{Row, Table},
};

use super::{
    client::{self, Client},
    table::{self, printable},
    top,
};
use crate::{
    status::sources::{Share, SourceGrouping, Sources},
    text::quantity,
};

/// How many of the destination ports a terminal shows.
const MAX_PORTS: usize = 6;

fn headings(first: &str) -> [&str; 4] {
    [first, "PASSED/s", "DROPPED/s", "FILTERED/s"]
}

/// The senders as `by` groups them or, without it, as the daemon would; and their heading.
fn senders(sources: &Sources, by: Option<SourceGrouping>) -> (&'static str, &[Share]) {
    let by = by.unwrap_or(sources.by);
    let heading = match by {
        SourceGrouping::Address => "SOURCE",
        SourceGrouping::Network => "NETWORK",
        SourceGrouping::SourcePort => "SOURCE PORT",
    };
    (heading, sources.grouped(by))
}

fn remedies(senders: &[Share]) -> impl Iterator<Item = String> {
    senders.iter().filter_map(|Share { name, remedy, .. }| {
        Some(printable(&format!("to stop {name}: {}", remedy.as_ref()?)))
    })
}

/// Shows the busiest sources live. Without a terminal, it prints one second's.
pub fn run(
    client: Client,
    vips: &[String],
    by: Option<SourceGrouping>,
    out: &mut impl Write,
) -> Result<()> {
    let path = format!("/api/v1/sources?seconds=1{}", client::choosing(vips));
    let first: Sources = client.get(&path)?;
    if !io::stdout().is_terminal() {
        let (heading, senders) = senders(&first, by);
        table::print(out, headings(heading), senders.iter().map(cells))?;
        writeln!(out)?;
        table::print(out, headings("TO"), first.ports.iter().map(cells))?;
        writeln!(out, "\n{}", basis(&first))?;
        return remedies(senders).try_for_each(|line| Ok(writeln!(out, "{line}")?));
    }

    // Each answer takes its second, and the keys must not wait for it.
    let (sender, answers) = mpsc::channel();
    std::thread::spawn(move || {
        loop {
            let answer = client.get(&path);
            let pause = if answer.is_ok() {
                Duration::ZERO
            } else {
                Duration::from_secs(1)
            };
            if sender.send(answer).is_err() {
                return;
            }
            std::thread::sleep(pause);
        }
    });
    top::in_terminal(|terminal| watch(terminal, first, by, &answers))
}

/// The busiest sources, such as `192.0.2.1 (500/s), others (3/s)`. `None` if felis cannot tell.
pub fn busiest_senders(client: &Client, vips: &[String]) -> Option<String> {
    let path = format!(
        "/api/v1/sources?seconds=2&drained={}{}",
        vips.is_empty(),
        client::choosing(vips)
    );
    let found: Sources = client.get(&path).ok()?;
    let named = found.sources.iter().map(|source| {
        format!(
            "{} ({}/s)",
            printable(&source.name),
            rate(source.passed_pps + source.dropped_pps)
        )
    });
    Some(crate::text::some_of(named)).filter(|text| !text.is_empty())
}

fn rate(per_second: f64) -> String {
    quantity(per_second.ceil())
}

fn cells(share: &Share) -> [String; 4] {
    [
        printable(&share.name),
        rate(share.passed_pps),
        rate(share.dropped_pps - share.filtered_pps),
        rate(share.filtered_pps),
    ]
}

fn basis(sources: &Sources) -> String {
    match &sources.blind_spot {
        Some(blind_spot) => printable(&format!("packets may go unseen, because {blind_spot}")),
        None => format!("estimated from {} samples", sources.samples),
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    mut last: Sources,
    by: Option<SourceGrouping>,
    answers: &mpsc::Receiver<Result<Sources>>,
) -> Result<()> {
    let mut notice = String::new();
    loop {
        for answer in answers.try_iter() {
            notice.clear();
            match answer {
                Ok(sources) => last = sources,
                Err(error) => notice = printable(&format!("  out of date: {error:#}")),
            }
        }
        terminal.draw(|frame| draw(frame, &last, by, &notice))?;
        if event::poll(Duration::from_millis(100))?
            && let Event::Key(key) = event::read()?
            && top::is_to_quit(key)
        {
            return Ok(());
        }
    }
}

fn draw(frame: &mut Frame, sources: &Sources, by: Option<SourceGrouping>, notice: &str) {
    let (heading, senders) = senders(sources, by);
    let remedies = remedies(senders).collect::<Text>().bold();
    let lines = remedies.height().try_into().unwrap_or(0);
    let [body, advice, footer] = Layout::vertical([
        Constraint::Fill(1),
        Constraint::Length(lines),
        Constraint::Length(1),
    ])
    .areas(frame.area());
    // Side by side, they would leave no room for an IPv6 prefix.
    let ports = sources.ports.len().min(MAX_PORTS) + 1;
    let [upper, lower] = Layout::vertical([
        Constraint::Fill(1),
        Constraint::Length(ports.try_into().unwrap_or(0)),
    ])
    .spacing(1)
    .areas(body);
    let row = |[name, rates @ ..]: [String; 4]| {
        let rates = rates.map(|rate| Line::from(rate).right_aligned());
        Row::new(std::iter::once(Line::from(name)).chain(rates))
    };
    for (area, heading, shares) in [(upper, heading, senders), (lower, "TO", &sources.ports)] {
        let widths = [
            Constraint::Max(30),
            Constraint::Length(10),
            Constraint::Length(10),
            Constraint::Length(10),
        ];
        let table = Table::new(shares.iter().map(cells).map(row), widths);
        let header = row(headings(heading).map(Into::into)).reversed();
        frame.render_widget(table.header(header), area);
    }
    frame.render_widget(remedies, advice);
    let words = format!("q quit  {}", basis(sources));
    frame.render_widget(Line::from_iter([words.dim(), notice.red()]), footer);
}
