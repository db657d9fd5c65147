//! `felis top`.

use std::{
    collections::HashMap,
    io::IsTerminal,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
    layout::{Constraint, Layout},
    prelude::FromCrossterm,
    style::{Color, Style, Stylize},
    text::Line,
    widgets::{Cell, Row, Table},
};

use super::{
    answer::UsageError,
    client::Client,
    table::{printable, tone},
};
use crate::{
    config::Name,
    engine::VipState,
    status::view::{Traffic, TrafficSample},
    text::quantity,
};

const PATH: &str = "/api/v1/traffic";
const HEADINGS: [&str; 4] = [
    "PASSED pkt/s",
    "PASSED bit/s",
    "DROPPED pkt/s",
    "DROPPED bit/s",
];

/// In the order of the headings.
type Rates = [f64; 4];

struct VipRates {
    name: Name,
    state: VipState,
    rates: Rates,
}

impl VipRates {
    fn packets(&self) -> f64 {
        let [passed, _, dropped, _] = self.rates;
        passed + dropped
    }
}

#[derive(Default)]
struct Screen {
    /// The busiest first.
    vips: Vec<VipRates>,
    notice: String,
    scrolled: usize,
}

pub fn run(client: &Client) -> Result<()> {
    let first = client.get(PATH)?;
    if !std::io::stdout().is_terminal() {
        bail!(UsageError(
            "`felis top` needs a terminal; a script can use `felis status --format json`".into()
        ));
    }
    let result = watch(&mut ratatui::try_init()?, client, first);
    ratatui::restore();
    result
}

fn watch(terminal: &mut DefaultTerminal, client: &Client, mut last: TrafficSample) -> Result<()> {
    let mut screen = Screen::default();
    screen.update(&last, &last);
    let mut due = Instant::now() + Duration::from_millis(250);
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            due = Instant::now() + Duration::from_secs(1);
            match client.get(PATH) {
                Ok(sample) => screen.update(&std::mem::replace(&mut last, sample), &last),
                Err(error) => screen.notice = printable(&format!("out of date: {error:#}")),
            }
        } else if let Event::Key(key) = event::read()? {
            let step = match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Down | KeyCode::Char('j') => 1,
                KeyCode::Up | KeyCode::Char('k') => -1,
                KeyCode::PageDown => 20,
                KeyCode::PageUp => -20,
                _ => 0,
            };
            screen.scrolled = screen
                .scrolled
                .saturating_add_signed(step)
                .min(screen.vips.len().saturating_sub(1));
        }
    }
}

impl Screen {
    fn update(&mut self, before: &TrafficSample, now: &TrafficSample) {
        let seconds = (now.uptime_seconds - before.uptime_seconds).max(1e-3);
        let figures = |t: Traffic| {
            [
                t.passed_packets,
                t.passed_bytes * 8,
                t.dropped_packets,
                t.dropped_bytes * 8,
            ]
        };
        let before: HashMap<_, _> = before
            .vips
            .iter()
            .map(|vip| (&vip.name, vip.traffic))
            .collect();
        let vips = now.vips.iter().map(|vip| {
            let old = figures(before.get(&vip.name).copied().unwrap_or(vip.traffic));
            let new = figures(vip.traffic);
            VipRates {
                name: vip.name.clone(),
                state: vip.state_name,
                rates: std::array::from_fn(|at| new[at].saturating_sub(old[at]) as f64 / seconds),
            }
        });

        self.vips = vips.collect();
        self.vips
            .sort_by(|a, b| b.packets().total_cmp(&a.packets()));
        self.notice = if now.counting {
            ""
        } else {
            "the filter is not attached, so traffic goes uncounted"
        }
        .into();
    }

    fn draw(&self, frame: &mut Frame) {
        let [body, footer] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let right = |text: String| Cell::new(Line::from(text).right_aligned());
        let row = |name: &str, state: &'static str, rates: &Rates| {
            let style = tone(state).map_or_else(Style::new, |tone| {
                Style::new().fg(Color::from_crossterm(tone))
            });
            Row::new(
                [Cell::new(printable(name)), Cell::new(state).style(style)]
                    .into_iter()
                    .chain(rates.map(quantity).map(right)),
            )
        };

        let total =
            std::array::from_fn(|at| self.vips.iter().fold(0.0, |sum, vip| sum + vip.rates[at]));
        let visible = self
            .vips
            .iter()
            .skip(self.scrolled)
            .take(body.height.into());
        let rows = std::iter::once(row("all VIPs", "", &total).bold())
            .chain(visible.map(|vip| row(&vip.name, vip.state.as_str(), &vip.rates)));
        let headings = Row::new(
            [Cell::new("VIP"), Cell::new("STATE")]
                .into_iter()
                .chain(HEADINGS.map(Into::into).map(right)),
        );
        let widths = [Constraint::Fill(1), Constraint::Length(10)]
            .into_iter()
            .chain([Constraint::Length(13); 4]);
        frame.render_widget(Table::new(rows, widths).header(headings.reversed()), body);
        frame.render_widget(
            Line::from_iter(["q quit  ↑↓ scroll  ".dim(), self.notice.as_str().red()]),
            footer,
        );
    }
}
