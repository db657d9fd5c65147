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
    text::Line,
    widgets::{Row, Table},
};

use super::{
    client::{self, Client},
    table::{self, printable},
    top,
};
use crate::{
    status::sources::{Share, Sources},
    text::quantity,
};

const SOURCES: [&str; 3] = ["SOURCE", "PASSED/s", "DROPPED/s"];
const PORTS: [&str; 3] = ["TO", "PASSED/s", "DROPPED/s"];

/// Shows the busiest sources live. Without a terminal, it prints one second's.
pub fn run(client: Client, vips: &[String], out: &mut impl Write) -> Result<()> {
    let path = format!("/api/v1/sources?seconds=1{}", client::choosing(vips));
    let first: Sources = client.get(&path)?;
    if !io::stdout().is_terminal() {
        table::print(out, SOURCES, first.sources.iter().map(cells))?;
        writeln!(out)?;
        table::print(out, PORTS, first.ports.iter().map(cells))?;
        return Ok(writeln!(out, "\n{}", basis(&first))?);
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
    let result = watch(&mut ratatui::try_init()?, first, &answers);
    ratatui::restore();
    result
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

fn cells(share: &Share) -> [String; 3] {
    [
        printable(&share.name),
        rate(share.passed_pps),
        rate(share.dropped_pps),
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
        terminal.draw(|frame| draw(frame, &last, &notice))?;
        if event::poll(Duration::from_millis(100))?
            && let Event::Key(key) = event::read()?
            && top::is_to_quit(key)
        {
            return Ok(());
        }
    }
}

fn draw(frame: &mut Frame, sources: &Sources, notice: &str) {
    let [body, footer] =
        Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
    let [left, right] = Layout::horizontal([Constraint::Fill(3), Constraint::Fill(2)])
        .spacing(2)
        .areas(body);
    let row = |[name, passed, dropped]: [String; 3]| {
        Row::new([
            Line::from(name),
            Line::from(passed).right_aligned(),
            Line::from(dropped).right_aligned(),
        ])
    };
    for (area, headings, shares) in [
        (left, SOURCES, &sources.sources),
        (right, PORTS, &sources.ports),
    ] {
        let widths = [
            Constraint::Fill(1),
            Constraint::Length(8),
            Constraint::Length(9),
        ];
        let table = Table::new(shares.iter().map(cells).map(row), widths);
        frame.render_widget(table.header(row(headings.map(Into::into)).reversed()), area);
    }
    let words = format!("q quit  {}", basis(sources));
    frame.render_widget(Line::from_iter([words.dim(), notice.red()]), footer);
}
