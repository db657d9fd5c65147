//! `felis block`, `felis unblock` and `felis blocks`.

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use http::Method;
use serde::Serialize;

use super::{
    answer::{Answer, UsageError},
    arguments::{self, Format},
    client::Client,
    table::{self, printable},
};
use crate::{
    config::SourcePrefix,
    status::blocks::{
        Block, BlockList, BlockOutcome, BlockRequest, NodeOutcome, SiteOutcome, UnblockRequest,
    },
    text::{self, count, one_line, some_of},
};

const PATH: &str = "/api/v1/blocks";

pub fn block(options: arguments::Block, out: &mut impl Write) -> Result<Answer> {
    let request = BlockRequest {
        prefixes: prefixes(&options.sources.prefixes)?,
        vip: options.vip.as_deref().map(Into::into),
        duration: options.duration,
        reason: options.reason,
        force: options.force,
    };
    let sources = some_of(request.prefixes.iter().map(|prefix| prefix.0.to_string()));
    let vips = options
        .vip
        .map_or("all VIPs".into(), |vip| format!("VIP {}", printable(&vip)));
    let done = format!(
        "blocked {sources} from {vips} {}",
        options.duration.in_words()
    );
    send(
        &options.sources,
        Method::PUT,
        &request,
        |_| done.clone(),
        out,
    )
}

pub fn unblock(options: &arguments::Unblock, out: &mut impl Write) -> Result<Answer> {
    let request = UnblockRequest {
        prefixes: prefixes(&options.sources.prefixes)?,
        vip: options.vip.as_deref().map(Into::into),
    };
    let done = |lifted| format!("lifted {}", count(lifted, "block"));
    send(&options.sources, Method::DELETE, &request, done, out)
}

/// Reads the arguments, of which `-` stands for standard input. Published lists have comments
/// after `#` or `;`.
fn prefixes(arguments: &[String]) -> Result<Vec<SourcePrefix>> {
    let mut prefixes = Vec::new();
    for argument in arguments {
        let input = match argument.as_str() {
            "-" => io::read_to_string(io::stdin()).context("cannot read standard input")?,
            _ => argument.clone(),
        };
        let lines = input.trim_start_matches('\u{feff}').lines();
        let words = lines
            .filter_map(|line| line.split(['#', ';']).next())
            .flat_map(|line| line.split([',', ' ', '\t']));
        for word in words.filter(|word| !word.is_empty()) {
            let explain = |error| UsageError(format!("`{}`: {error}", one_line(word)));
            prefixes.push(word.parse().map_err(explain)?);
        }
    }
    if prefixes.is_empty() {
        bail!(UsageError("there is no prefix".into()));
    }
    Ok(prefixes)
}

/// Sends a change, and prints what has come of it. `done` says what so many changes are.
fn send(
    sources: &arguments::BlockArguments,
    method: Method,
    request: &impl Serialize,
    done: impl Fn(usize) -> String,
    out: &mut impl Write,
) -> Result<Answer> {
    let client = Client::urgent(&sources.daemon)?;
    let body = Some(serde_json::to_vec(request)?);
    if !sources.site {
        let outcome: BlockOutcome = client.json(method, PATH, body)?;
        writeln!(out, "{}", done(outcome.changed))?;
        for note in &outcome.notes {
            writeln!(out, "note: {}", printable(note))?;
        }
        for problem in &outcome.problems {
            writeln!(io::stderr(), "error: {}", printable(problem))?;
        }
        return Ok(outcome.problems.is_empty().into());
    }

    let SiteOutcome { nodes } = client.json(method, &format!("{PATH}?site=true"), body)?;
    table::print(
        out,
        ["NODE", "ADDRESS", "RESULT", "WHY"],
        nodes.iter().map(node_row),
    )?;
    let changed = nodes.iter().map(|node| node.reply.outcome.changed).max();
    let complete = nodes.iter().filter(|node| result(node) == "done").count();
    let all = count(nodes.len(), "node");
    writeln!(out, "{} on {complete} of {all}", done(changed.unwrap_or(0)))?;
    Ok((complete == nodes.len()).into())
}

fn result(NodeOutcome { reply, .. }: &NodeOutcome) -> &'static str {
    match (&reply.hostname, &reply.error) {
        (None, _) => "unknown",
        (_, Some(_)) => "refused",
        _ if reply.outcome.problems.is_empty() => "done",
        _ => "partly",
    }
}

fn node_row(node @ NodeOutcome { address, reply }: &NodeOutcome) -> [String; 4] {
    let BlockOutcome {
        notes, problems, ..
    } = &reply.outcome;
    let why: Vec<_> = reply
        .error
        .iter()
        .chain(problems)
        .chain(notes)
        .cloned()
        .collect();
    [
        reply.hostname.clone().unwrap_or("-".into()),
        address.to_string(),
        result(node).into(),
        why.join("; "),
    ]
}

pub fn list(client: &Client, format: Format, out: &mut impl Write) -> Result<()> {
    let list: BlockList = client.get(PATH)?;
    if format == Format::Json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&list)?)?);
    }
    if list.blocks.is_empty() {
        return Ok(writeln!(out, "There are no blocks.")?);
    }
    let row = |block: Block| {
        let left = block.terms.until.map(|until| text::age_at(until, list.now));
        let dropped = block.dropped_packets.map(|sum| text::quantity(sum as f64));
        [
            block.prefix.to_string(),
            block.vip.as_deref().unwrap_or("(all)").into(),
            dropped.unwrap_or("-".into()),
            left.unwrap_or("forever".into()),
            block.terms.by.unwrap_or("-".into()),
            block.terms.reason.unwrap_or_default(),
        ]
    };
    let headings = ["SOURCE", "VIP", "PACKETS", "LEFT", "BY", "REASON"];
    Ok(table::print(
        out,
        headings,
        list.blocks.into_iter().map(row),
    )?)
}
