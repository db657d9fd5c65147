//! BIRD as a router.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
};

use crate::{Host, Process, wait_for, wait_until};

pub struct Bird {
    pub host: Host,
    pub process: Process,
}

/// A route's attributes as a router prints them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    pub path: String,
    pub next_hop: String,
    pub communities: String,
    pub large_communities: String,
    pub med: String,
    pub local_pref: String,
}

impl Bird {
    pub fn start(host: &Host, config: &str) -> Self {
        host.write("bird.conf", format!("log stderr all;\n{config}"));
        let mut bird = Self {
            host: host.clone(),
            process: host.start("bird", "bird -f -c bird.conf -s bird.sock"),
        };
        wait_until("BIRD to start", || {
            assert!(bird.process.exited().is_none(), "BIRD did not start");
            UnixStream::connect(host.path("bird.sock")).is_ok()
        });
        bird
    }

    /// What `birdc` would print, without the codes that start the lines.
    pub fn ask(&self, command: &str) -> String {
        let mut socket = UnixStream::connect(self.host.path("bird.sock")).expect("BIRD's socket");
        socket
            .write_all(format!("{command}\n").as_bytes())
            .expect("BIRD's socket");
        let mut reply = String::new();
        for line in BufReader::new(socket).lines().skip(1).map_while(Result::ok) {
            let has_code = !line.starts_with(' ');
            reply.extend([
                line.get(if has_code { 5 } else { 1 }..).unwrap_or_default(),
                "\n",
            ]);
            if has_code && line.as_bytes().get(4) != Some(&b'-') {
                break;
            }
        }
        reply
    }

    /// The routes from one neighbor, by prefix.
    pub fn routes(&self, protocol: &str) -> BTreeMap<String, Route> {
        let mut routes = BTreeMap::<String, Route>::new();
        let mut prefix = String::new();
        for line in self
            .ask(&format!("show route all protocol {protocol}"))
            .lines()
        {
            if let Some(first) = line
                .split(' ')
                .next()
                .filter(|word| word.contains('/') && !line.starts_with('\t'))
            {
                first.clone_into(&mut prefix);
            } else if let Some((name, value)) = line
                .trim()
                .strip_prefix("BGP.")
                .and_then(|line| line.split_once(':'))
            {
                let route = routes.entry(prefix.clone()).or_default();
                *match name {
                    "as_path" => &mut route.path,
                    "next_hop" => &mut route.next_hop,
                    "community" => &mut route.communities,
                    "large_community" => &mut route.large_communities,
                    "med" => &mut route.med,
                    "local_pref" => &mut route.local_pref,
                    _ => continue,
                } = value.trim().into();
            }
        }
        routes
    }

    pub fn prefixes(&self, protocol: &str) -> Vec<String> {
        self.routes(protocol).into_keys().collect()
    }

    #[track_caller]
    pub fn wait_for_route(&self, protocol: &str, prefix: &str) -> Route {
        wait_for(&format!("a route to {prefix}"), || {
            self.routes(protocol).remove(prefix)
        })
    }

    /// How many routes it holds from a neighbor. Cheap however many there are.
    pub fn count(&self, protocol: &str) -> u64 {
        self.statistic(protocol, "Routes:")
    }

    /// How many announcements and withdrawals it has had in this session.
    pub fn changes(&self, protocol: &str) -> (u64, u64) {
        (
            self.statistic(protocol, "Import updates:"),
            self.statistic(protocol, "Import withdraws:"),
        )
    }

    fn statistic(&self, protocol: &str, label: &str) -> u64 {
        let about = self.ask(&format!("show protocols all {protocol}"));
        about
            .lines()
            .filter_map(|line| {
                line.trim()
                    .strip_prefix(label)?
                    .split_whitespace()
                    .next()?
                    .parse::<u64>()
                    .ok()
            })
            .sum()
    }
}
