//! A felis daemon, seen from outside.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::Value;

use crate::{Host, Process, http, wait_eq, wait_until};

pub const API: &str = "127.0.0.1:59179";

pub struct Felis {
    pub host: Host,
    pub binary: PathBuf,
    pub process: Process,
}

/// How a command ended.
#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    /// Standard output, then standard error.
    pub text: String,
}

impl Finished {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().expect("a command starts");
        Self {
            code: output.status.code().unwrap_or(-1),
            text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        }
    }

    /// Insists on an exit status, and on some words.
    #[track_caller]
    pub fn expect(&self, code: i32, words: &str) {
        assert!(
            self.code == code && self.text.contains(words),
            "expected {code} and `{words}`, got {}:\n{}",
            self.code,
            self.text
        );
    }
}

impl Felis {
    /// Writes the host's `felis.toml`. `body` is TOML to follow `schema`; the paths of the lab are
    /// put into its `api`, `paths` and `xdp` tables, which it may extend with dotted keys before
    /// its first header.
    pub fn configure(host: &Host, body: &str) -> PathBuf {
        let [socket, state, pins] =
            ["felis.sock", "state", "pins"].map(|name| host.path(name).display().to_string());
        let paths = format!(
            "api.socket = '{socket}'\npaths.state_dir = '{state}'\nxdp.pin_path = '{pins}'"
        );
        host.write("felis.toml", format!("schema = 'v1'\n{paths}\n{body}\n"))
    }

    /// `felis run` on the host's file.
    pub fn run_command(host: &Host, binary: &Path) -> Command {
        let mut command = host.command(binary);
        command.args(["run", "--config", "felis.toml"]);
        command
    }

    /// Starts the daemon, and waits until it answers.
    #[track_caller]
    pub fn start(host: &Host, binary: &Path, body: &str) -> Self {
        Self::configure(host, body);
        Self::launch(host, binary, Self::run_command(host, binary))
    }

    #[track_caller]
    pub fn launch(host: &Host, binary: &Path, command: Command) -> Self {
        Self::adopt(
            host,
            binary,
            Process::start(command, host.path("felis.log")),
        )
    }

    #[track_caller]
    pub fn adopt(host: &Host, binary: &Path, process: Process) -> Self {
        let mut felis = Self {
            host: host.clone(),
            binary: binary.into(),
            process,
        };
        wait_until("felis to answer", || {
            assert!(felis.process.exited().is_none(), "felis did not start");
            http::request(host, API, "GET /healthz", &[], "").is_ok()
        });
        felis
    }

    /// Starts `felis run --take-over`, after the words of `wrapper` if there are any.
    pub fn start_successor(&self, wrapper: &str) -> Process {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let name = format!("successor-{}", STARTED.fetch_add(1, Ordering::Relaxed));
        let line = format!(
            "{wrapper} {} run --take-over --config felis.toml",
            self.binary.display()
        );
        self.host.start(&name, &line)
    }

    /// Has a new daemon take this one's place, with the file as it is now.
    #[track_caller]
    pub fn take_over(&mut self) {
        self.hand_over_to(self.start_successor(""));
    }

    #[track_caller]
    pub fn hand_over_to(&mut self, mut successor: Process) {
        wait_until("the successor to start", || {
            assert!(successor.exited().is_none(), "the successor has exited");
            successor.log().contains("started with")
        });
        assert_eq!(self.process.wait().code(), Some(0));
        self.process = successor;
    }

    /// A command such as `drain --wait`, pointed at this daemon.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.host.command(&self.binary);
        command
            .args(words.split_whitespace())
            .args(["--config", "felis.toml"]);
        command
    }

    pub fn cli(&self, words: &str) -> Finished {
        Finished::of(&mut self.command(words))
    }

    #[track_caller]
    pub fn http(&self, request: &str) -> http::Reply {
        http::request(&self.host, API, request, &[], "").expect("felis answers")
    }

    /// Rewrites the file and reloads it.
    #[track_caller]
    pub fn reload(&self, body: &str) -> Value {
        Self::configure(&self.host, body);
        self.http("POST /api/v1/reload").json()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.http("GET /status").json()
    }

    /// A VIP's status, or null.
    #[track_caller]
    pub fn vip(&self, name: &str) -> Value {
        let status = self.http(&format!("GET /status?q={name}")).json();
        status["vips"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|vip| vip["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_state(&self, vip: &str, state: &str) {
        wait_eq(|| self.vip(vip)["state_name"].clone(), state);
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_eq(|| self.http("GET /readyz").body, "ok\n");
    }

    /// The sum of the series that start with `series`. `None` if there is none.
    #[track_caller]
    pub fn metric(&self, series: &str) -> Option<f64> {
        let page = self.http("GET /metrics").body;
        let values = page
            .lines()
            .filter(|line| line.starts_with(series))
            .filter_map(|line| line.rsplit(' ').next()?.parse().ok());
        values.reduce(|a: f64, b| a + b)
    }

    /// Waits until a VIP's checks have had this many more results. That is the way to see that
    /// something does not happen, without guessing how long to sleep.
    #[track_caller]
    pub fn wait_for_probes(&self, vip: &str, count: u32) {
        let probes = || {
            self.metric(&format!("felis_check_total{{vip=\"{vip}\""))
                .unwrap_or(0.0)
        };
        let goal = probes() + f64::from(count);
        wait_until("more probes", || probes() >= goal);
    }

    /// A VIP's packets: passed and dropped.
    #[track_caller]
    pub fn packets(&self, vip: &str) -> (u64, u64) {
        let traffic = &self.vip(vip)["traffic"];
        (
            traffic["passed_packets"].as_u64().unwrap_or(0),
            traffic["dropped_packets"].as_u64().unwrap_or(0),
        )
    }

    /// A pinned map's entries, as bpftool formats them from their BTF.
    #[track_caller]
    pub fn pinned(&self, map: &str) -> Vec<Value> {
        serde_json::from_str(
            &self
                .host
                .run(&format!("bpftool map dump pinned pins/{map}")),
        )
        .expect("bpftool prints named fields")
    }
}
