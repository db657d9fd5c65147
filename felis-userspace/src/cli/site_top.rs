//! `felis top --site`.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use anyhow::Result;
use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event, KeyCode},
    layout::{Constraint, Layout},
    style::Stylize,
    text::{Line, Text},
    widgets::{Cell, Row, Table},
};

use super::{
    client::Client,
    site_status::{passed_pps, percent, rate, warnings, why},
    table::printable,
    top::{in_terminal, is_to_quit, right_aligned, scroll_step, style_of},
};
use crate::status::site_view::{SiteView, State};

const PATH: &str = "/api/v1/site";
const NODE_WIDTH: u16 = 12;

struct Screen {
    /// An error replaces the view, which would be taken for the present.
    view: Result<SiteView>,
    first_vip: usize,
    first_node: usize,
}

pub fn run(client: &Client) -> Result<()> {
    let view = Ok(fetch(client)?);
    in_terminal(|terminal| {
        watch(
            terminal,
            client,
            Screen {
                view,
                first_vip: 0,
                first_node: 0,
            },
        )
    })
}

/// The view, with the busiest VIPs first.
fn fetch(client: &Client) -> Result<SiteView> {
    let mut view: SiteView = client.get(PATH)?;
    view.vips.sort_by_cached_key(|vip| Reverse(passed_pps(vip)));
    Ok(view)
}

fn watch(terminal: &mut DefaultTerminal, client: &Client, mut screen: Screen) -> Result<()> {
    let mut due = Instant::now() + Duration::from_secs(1);
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            screen.view = fetch(client);
            due = Instant::now() + Duration::from_secs(1);
        } else if let Event::Key(key) = event::read()? {
            if is_to_quit(key) {
                return Ok(());
            }
            screen.scroll(key.code);
        }
    }
}

impl Screen {
    fn scroll(&mut self, key: KeyCode) {
        let Ok(view) = &self.view else { return };
        let sideways = match key {
            KeyCode::Right | KeyCode::Char('l') => 1,
            KeyCode::Left | KeyCode::Char('h') => -1,
            _ => 0,
        };
        let moved = |at: usize, step, count: usize| {
            at.saturating_add_signed(step).min(count.saturating_sub(1))
        };
        self.first_vip = moved(self.first_vip, scroll_step(key), view.vips.len());
        self.first_node = moved(self.first_node, sideways, view.nodes.len());
    }

    fn draw(&self, frame: &mut Frame) {
        let view = match &self.view {
            Ok(view) => view,
            Err(error) => {
                let line = printable(&format!("no view of the site: {error:#}")).red();
                return frame.render_widget(line, frame.area());
            }
        };
        let warnings: Text = warnings(view)
            .iter()
            .map(|warning| printable(warning).red())
            .collect();
        let height = frame.area().height;
        let up_to = |lines: usize, max: u16| {
            Constraint::Length(u16::try_from(lines).unwrap_or(max).min(max))
        };
        let heights = [
            up_to(view.nodes.len() + 2, height / 2),
            Constraint::Fill(1),
            up_to(warnings.height(), height / 4),
            Constraint::Length(1),
        ];
        let [nodes, vips, notices, footer] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(self.node_table(view), nodes);
        frame.render_widget(self.vip_table(view, vips.width, vips.height), vips);
        frame.render_widget(warnings, notices);
        let more = if view.next.is_some() {
            "  only the first 1,000 VIPs by name"
        } else {
            ""
        };
        frame.render_widget(
            Line::from_iter(["q quit  ↑↓ VIPs  ←→ nodes", more]).dim(),
            footer,
        );
    }

    fn node_table(&self, view: &SiteView) -> Table<'static> {
        const FIGURES: [&str; 4] = ["PASSED pkt/s", "PASSED bit/s", "DROPPED pkt/s", "SHARE"];
        let row = |name: String, state: &'static str, figures: [String; 4], why: String| {
            let start = [Cell::new(name), Cell::new(state).style(style_of(state))];
            Row::new(
                start
                    .into_iter()
                    .chain(figures.map(right_aligned))
                    .chain([Cell::new(why)]),
            )
        };
        let rows = view.nodes.iter().skip(self.first_node).map(|node| {
            let rates = node.rates;
            let figures = [
                rate(rates.passed_pps),
                rate(rates.passed_bps),
                rate(rates.dropped_pps),
                percent(node.share),
            ];
            row(
                printable(&node.label()),
                node.state(),
                figures,
                printable(&why(node, view.now)),
            )
        });
        let widths = [16, 9, 12, 12, 13, 5]
            .map(Constraint::Length)
            .into_iter()
            .chain([Constraint::Fill(1)]);
        let headings = row(
            "NODE".into(),
            "STATE",
            FIGURES.map(String::from),
            "WHY".into(),
        );
        Table::new(rows, widths).header(headings.reversed())
    }

    /// Each VIP's share on each node or, where it is not announced, its state.
    fn vip_table(&self, view: &SiteView, width: u16, height: u16) -> Table<'static> {
        const FIXED: [u16; 3] = [20, 7, 12];
        let room =
            width.saturating_sub(FIXED.iter().map(|width| width + 1).sum()) / (NODE_WIDTH + 1);
        let shown = self.first_node..view.nodes.len().min(self.first_node + usize::from(room));
        let rows = view
            .vips
            .iter()
            .skip(self.first_vip)
            .take(height.into())
            .map(|vip| {
                let on_nodes = vip
                    .nodes
                    .get(shown.clone())
                    .unwrap_or_default()
                    .iter()
                    .map(|on| {
                        let state = on.state_name.as_str();
                        let text = match on.state_name {
                            State::Announced if on.priority.is_none() => {
                                return right_aligned("no router".into()).red();
                            }
                            State::Announced if on.share.is_some() => percent(on.share),
                            _ => state.into(),
                        };
                        right_aligned(text).style(style_of(state))
                    });
                let start = [
                    Cell::new(printable(&vip.name)),
                    right_aligned(vip.serving.to_string()),
                    right_aligned(rate(passed_pps(vip))),
                ];
                Row::new(start.into_iter().chain(on_nodes))
            });
        let labels = view
            .nodes
            .get(shown.clone())
            .unwrap_or_default()
            .iter()
            .map(|node| printable(&node.label()));
        let headings = ["SERVING", "PASSED pkt/s"]
            .map(String::from)
            .into_iter()
            .chain(labels)
            .map(right_aligned);
        let widths = FIXED
            .into_iter()
            .chain(shown.clone().map(|_| NODE_WIDTH))
            .map(Constraint::Length);
        Table::new(rows, widths)
            .header(Row::new([Cell::new("VIP")].into_iter().chain(headings)).reversed())
    }
}
