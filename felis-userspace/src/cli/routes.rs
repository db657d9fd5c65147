//! `felis routes`.

use std::io::{self, Write};

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{arguments::Format, client::Client, table};
use crate::{
    routing::default_route::DefaultStatus,
    status::view::{RouteList, SentRoute, UnsentRoute},
};

pub fn run(
    client: &Client,
    neighbor: Option<&str>,
    format: Format,
    out: &mut impl Write,
) -> Result<()> {
    let query =
        neighbor.map(|name| format!("?neighbor={}", utf8_percent_encode(name, NON_ALPHANUMERIC)));
    let list: RouteList = client.get(&format!("/api/v1/routes{}", query.unwrap_or_default()))?;
    if format == Format::Json {
        return Ok(out.write_all((serde_json::to_string_pretty(&list)? + "\n").as_bytes())?);
    }

    print(&list.routes, &list.not_sent, out)?;
    Ok(print_defaults(&list.default_routes, out)?)
}

pub fn print(
    routes: &[SentRoute],
    not_sent: &[UnsentRoute],
    out: &mut impl Write,
) -> io::Result<()> {
    if routes.is_empty() {
        writeln!(out, "No route has been sent.")?;
    } else {
        let headings = [
            "NEIGHBOR",
            "PREFIX",
            "VIP",
            "NEXT HOP",
            "AS PATH",
            "ORIGIN",
            "MED",
            "LOCAL PREF",
            "COMMUNITIES",
        ];
        table::print(out, headings, routes.iter().map(sent))?;
    }
    if !not_sent.is_empty() {
        writeln!(out)?;
        table::print(
            out,
            ["NEIGHBOR", "NOT SENT", "VIP", "WHY"],
            not_sent.iter().map(unsent),
        )?;
    }
    Ok(())
}

fn sent(route: &SentRoute) -> [String; 9] {
    let optional = |value: Option<u32>| value.map_or("-".into(), |value| value.to_string());
    let link_local = route
        .next_hop_link_local
        .filter(|address| *address != route.next_hop);
    let next_hops: Vec<_> = [route.next_hop]
        .into_iter()
        .chain(link_local)
        .map(|hop| hop.to_string())
        .collect();
    let weight = route.weight.map(|weight| format!("weight={weight}"));
    let communities: Vec<_> = route.communities.iter().cloned().chain(weight).collect();
    let path: Vec<_> = route.as_path.iter().map(u32::to_string).collect();
    [
        route.neighbor.to_string(),
        route.prefix.to_string(),
        route.vip.as_deref().unwrap_or("-").into(),
        next_hops.join(" "),
        if path.is_empty() {
            "-".into()
        } else {
            path.join(" ")
        },
        route.origin.as_str().into(),
        optional(route.med),
        optional(route.local_pref),
        communities.join(" "),
    ]
}

fn unsent(route: &UnsentRoute) -> [String; 4] {
    [
        route.neighbor.to_string(),
        route.prefix.to_string(),
        route.vip.to_string(),
        route.reason.clone(),
    ]
}

pub fn print_defaults(routes: &[DefaultStatus], out: &mut impl Write) -> io::Result<()> {
    let mut rows = Vec::new();
    for route in routes {
        let why = if route.adopted {
            "left by an earlier run".into()
        } else {
            route.problems.join("; ")
        };
        let row = |via: String, interface: &str, neighbor: &str, why: &str| {
            [
                &route.family,
                &via,
                interface,
                neighbor,
                &route.metric.to_string(),
                why,
            ]
            .map(String::from)
        };
        for hop in &route.next_hops {
            rows.push(row(
                hop.address.to_string(),
                &hop.interface,
                hop.neighbor.as_deref().unwrap_or("-"),
                &why,
            ));
        }
        if route.next_hops.is_empty() {
            rows.push(row(
                "-".into(),
                "-",
                "-",
                if why.is_empty() {
                    "no neighbor sends one"
                } else {
                    &why
                },
            ));
        }
    }

    if !rows.is_empty() {
        writeln!(out)?;
        table::print(
            out,
            [
                "DEFAULT ROUTE",
                "VIA",
                "INTERFACE",
                "NEIGHBOR",
                "METRIC",
                "WHY",
            ],
            rows,
        )?;
    }
    Ok(())
}
