//! `felis top`.

use std::{
    collections::HashMap,
    io::IsTerminal,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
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
    dataplane::xdp::{Counter, Group},
    engine::VipState,
    status::view::{Site, TrafficSample, VipTraffic},
    text::{quantity, some_of},
};

const PATH: &str = "/api/v1/traffic";
const HEADINGS: [&str; 7] = [
    "PASSED pkt/s",
    "PASSED bit/s",
    "DROPPED pkt/s",
    "DROPPED bit/s",
    "FILTERED/s",
    "RELAY OUT/s",
    "RELAY IN/s",
];
const FILTERED: usize = 4;

/// One VIP's rates, in the order of the headings.
type Rates = [f64; 7];

struct VipRates {
    name: Name,
    state: VipState,
    rates: Rates,
}

impl VipRates {
    fn packets(&self) -> f64 {
        let [passed, _, dropped, _, filtered, relayed, _] = self.rates;
        passed + dropped + filtered + relayed
    }
}

#[derive(Default)]
struct Screen {
    /// The VIPs, busiest first.
    vips: Vec<VipRates>,
    notice: String,
    /// A line about the other nodes, if there is a site.
    site: Option<Line<'static>>,
    has_vip_filters: bool,
    scrolled: usize,
}

pub fn run(client: &Client) -> Result<()> {
    let first = client.get(PATH)?;
    in_terminal(|terminal| watch(terminal, client, first))
}

/// Gives `show` the whole terminal for as long as it runs.
pub fn in_terminal(show: impl FnOnce(&mut DefaultTerminal) -> Result<()>) -> Result<()> {
    if !std::io::stdout().is_terminal() {
        bail!(UsageError(
            "`felis top` needs a terminal; a script can use `felis status --format json`".into()
        ));
    }
    let result = show(&mut ratatui::try_init()?);
    ratatui::restore();
    result
}

pub fn is_to_quit(key: KeyEvent) -> bool {
    match key.code {
        KeyCode::Char('q') | KeyCode::Esc => true,
        KeyCode::Char('c') => key.modifiers.contains(KeyModifiers::CONTROL),
        _ => false,
    }
}

/// By how many rows a key scrolls.
pub fn scroll_step(key: KeyCode) -> isize {
    match key {
        KeyCode::Down | KeyCode::Char('j') => 1,
        KeyCode::Up | KeyCode::Char('k') => -1,
        KeyCode::PageDown => 20,
        KeyCode::PageUp => -20,
        _ => 0,
    }
}

/// The style of a word that names a state.
pub fn style_of(state: &str) -> Style {
    tone(state).map_or_else(Style::new, |tone| {
        Style::new().fg(Color::from_crossterm(tone))
    })
}

pub fn right_aligned(text: String) -> Cell<'static> {
    Cell::new(Line::from(text).right_aligned())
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
            if is_to_quit(key) {
                return Ok(());
            }

            screen.scrolled = screen
                .scrolled
                .saturating_add_signed(scroll_step(key.code))
                .min(screen.vips.len().saturating_sub(1));
        }
    }
}

impl Screen {
    fn update(&mut self, before: &TrafficSample, now: &TrafficSample) {
        let seconds = (now.uptime_seconds - before.uptime_seconds).max(1e-3);

        let before: HashMap<_, _> = before.vips.iter().map(|vip| (&vip.name, vip)).collect();
        let vips = now.vips.iter().map(|vip| {
            let old = figures(before.get(&vip.name).unwrap_or(&vip));
            let new = figures(vip);
            VipRates {
                name: vip.name.clone(),
                state: vip.state_name,
                rates: std::array::from_fn(|at| new[at].saturating_sub(old[at]) as f64 / seconds),
            }
        });

        self.vips = vips.collect();
        self.vips
            .sort_by(|a, b| b.packets().total_cmp(&a.packets()));
        self.has_vip_filters = now.vips.iter().any(|vip| vip.counters.has(Group::Filtered));
        self.site = now.site.as_ref().map(site_line);
        self.notice = if now.counting {
            ""
        } else {
            "the filter is not attached, so traffic goes uncounted"
        }
        .into();
    }

    /// The columns of the features that are in use.
    fn columns(&self) -> impl Iterator<Item = usize> {
        (0..HEADINGS.len()).filter(|at| match *at {
            ..FILTERED => true,
            FILTERED => self.has_vip_filters,
            _ => self.site.is_some(),
        })
    }

    fn draw(&self, frame: &mut Frame) {
        let heights = [
            Constraint::Fill(1),
            Constraint::Length(self.site.is_some().into()),
            Constraint::Length(1),
        ];
        let [body, site, footer] = Layout::vertical(heights).areas(frame.area());
        if let Some(line) = &self.site {
            frame.render_widget(line, site);
        }

        let row = |name: &str, state: &'static str, rates: &Rates| {
            Row::new(
                [
                    Cell::new(printable(name)),
                    Cell::new(state).style(style_of(state)),
                ]
                .into_iter()
                .chain(self.columns().map(|at| right_aligned(quantity(rates[at])))),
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
                .chain(self.columns().map(|at| right_aligned(HEADINGS[at].into()))),
        );
        let widths = [Constraint::Fill(1), Constraint::Length(10)]
            .into_iter()
            .chain(
                self.columns()
                    .map(|at| Constraint::Length(HEADINGS[at].len().try_into().unwrap_or(0))),
            );
        frame.render_widget(Table::new(rows, widths).header(headings.reversed()), body);
        frame.render_widget(
            Line::from_iter(["q quit  ↑↓ scroll  ".dim(), self.notice.as_str().red()]),
            footer,
        );
    }
}

/// A VIP's counters, in the order of the headings.
fn figures(vip: &VipTraffic) -> [u64; 7] {
    let traffic = vip.traffic;

    [
        traffic.passed_packets,
        traffic.passed_bytes * 8,
        traffic.dropped_packets,
        traffic.dropped_bytes * 8,
        vip.counters.sum(Group::Filtered),
        vip.counters[Counter::RelayedOut],
        vip.counters[Counter::RelayedIn],
    ]
}

fn site_line(site: &Site) -> Line<'static> {
    let up = site.nodes.iter().filter(|node| node.up).count();
    let problems = site
        .nodes
        .iter()
        .filter_map(|node| Some(format!("{}: {}", node.address, node.problem.as_ref()?)));
    Line::from_iter([
        format!("{up} of {} other nodes up  ", site.nodes.len()).into(),
        printable(&some_of(site.problem.clone().into_iter().chain(problems))).red(),
    ])
}
