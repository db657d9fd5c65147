//! Aligned columns, in colour on a terminal.

use std::io::{self, IsTerminal, Write};

use ratatui::{
    crossterm::style::{Color, Stylize},
    text::Span,
};

use crate::text::is_unprintable;

pub fn has_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// The colour of a word that names a state.
pub fn tone(word: &str) -> Option<Color> {
    match word {
        "announced" | "ready" | "healthy" | "established" | "attached" | "up" | "pass" => {
            Some(Color::DarkGreen)
        }
        "pessimized" | "drained" | "unknown" | "connect" | "opensent" | "openconfirm" | "init"
        | "unmade" => Some(Color::DarkYellow),
        "withdrawn" | "not ready" | "unhealthy" | "active" | "idle" | "detached" | "down"
        | "fail" => Some(Color::DarkRed),
        _ => None,
    }
}

/// Replaces control characters, so that text from elsewhere cannot steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|character| {
            if is_unprintable(character) {
                '\u{fffd}'
            } else {
                character
            }
        })
        .collect()
}

/// Prints aligned rows. The first column holds names, and is never coloured. The last is not
/// padded.
pub fn print<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = std::iter::once(headings.map(str::to_owned))
        .chain(rows.into_iter().map(|row| row.map(|cell| printable(&cell))))
        .collect();
    let width = |cell: &str| Span::raw(cell).width();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| width(&row[column]))
            .max()
            .unwrap_or(0)
    });
    let colour = has_colour();
    let mut out = io::BufWriter::new(out);
    for (number, row) in rows.iter().enumerate() {
        let cells = row
            .iter()
            .zip(widths)
            .enumerate()
            .map(|(column, (cell, room))| {
                let padding = " ".repeat(room - width(cell) + 2);
                match tone(cell) {
                    _ if colour && number == 0 => format!("{}{padding}", cell.as_str().bold()),
                    Some(tone) if colour && column > 0 => {
                        format!("{}{padding}", cell.as_str().with(tone))
                    }
                    _ => format!("{cell}{padding}"),
                }
            });
        writeln!(out, "{}", cells.collect::<String>().trim_end())?;
    }
    out.flush()
}
