//! felis with less CPU than its checks need.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use felis_lab::{Felis, Process, Site, nginx, wait_until};
use rustix::process::Pid;

use super::{Report, daemon::milliseconds, servers::HTTP, threads};

const TLS: &str =
    "type = 'http', http = { host = '127.0.0.1', proto = 'https', tls_insecure = true }";
const JQ: &str = "type = 'http', http = { host = '127.0.0.1', port = 81, response_jq = '.ok' }";
const EXEC: &str = "type = 'exec', exec.command = ['true']";

struct Case {
    name: &'static str,
    /// How many checks there are, beside 20 plain HTTP ones. All have the default interval, timeout
    /// and `fall`.
    checks: u32,
    check: &'static str,
    busy_loops: usize,
    has_quota: bool,
}

const CASES: [Case; 4] = [
    Case {
        name: "200 exec checks, 8 busy loops",
        checks: 200,
        check: EXEC,
        busy_loops: 8,
        has_quota: false,
    },
    Case {
        name: "200 jq checks, 8 busy loops",
        checks: 200,
        check: JQ,
        busy_loops: 8,
        has_quota: false,
    },
    Case {
        name: "3,000 TLS checks",
        checks: 3000,
        check: TLS,
        busy_loops: 0,
        has_quota: false,
    },
    Case {
        name: "1,000 HTTP checks, half the CPU",
        checks: 1000,
        check: HTTP,
        busy_loops: 0,
        has_quota: true,
    },
];

pub fn run(binary: &Path, report: &mut Report) {
    for case in &CASES {
        eprintln!("{}", case.name);
        measure(binary, case, report);
    }
}

fn config(case: &Case) -> String {
    let vip = |n| {
        let check = if n < 20 { HTTP } else { case.check };
        format!(
            "[[vips]]\nname = 'v{n}'\nprefix = '{}'\ncheck = {{ {check} }}\n\
             policy.fail_action = 'withdraw'\n",
            Site::address(n)
        )
    };
    let mortal = Site::vip_with(
        "web",
        "198.51.100.10",
        "interval = '1s', timeout = '900ms'",
        "fail_action = 'withdraw'",
    );
    format!(
        "{}{mortal}{}",
        Site::HEAD,
        (0..20 + case.checks).map(vip).collect::<String>()
    )
}

/// Two servers, so that handshakes do not hold up plain requests. They answer at once, whatever
/// else runs.
fn start_servers(site: &Site) -> [Process; 2] {
    site.edge.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem \
         -out own.pem -subj /CN=lab",
    );
    let plain = nginx(
        &site.edge,
        "server { listen 81 backlog=4096; return 200 '{\"ok\": true}'; }",
        "127.0.0.1:81",
    );
    let tls = nginx(
        &site.edge,
        "server \
         { listen 443 ssl backlog=4096; ssl_certificate own.pem; ssl_certificate_key key.pem; \
         return 200; }",
        "127.0.0.1:443",
    );
    let servers = [plain, tls];
    for server in &servers {
        threads::make_real_time(Pid::from_raw(server.id().cast_signed()).expect("an ID"))
            .expect("root may");
    }
    servers
}

fn measure(binary: &Path, case: &Case, report: &mut Report) {
    let site = Site::new();
    let _servers = start_servers(&site);
    let bird = site.bird();
    // Made first, so that it is removed after felis has ended.
    let quota = case.has_quota.then(Quota::new);
    let felis = Felis::start(&site.edge, binary, &config(case));
    wait_until("the routes", || {
        bird.count("edge") == u64::from(case.checks) + 21
    });

    if let Some(quota) = &quota {
        let before = felis.process.usage().cpu;
        std::thread::sleep(Duration::from_secs(3));
        quota.impose(
            felis.process.id(),
            felis
                .process
                .usage()
                .cpu
                .saturating_sub(before)
                .as_secs_f64()
                / 3.0
                / 2.0,
        );
    }
    let _loops: Vec<_> = (0..case.busy_loops)
        .map(|_| site.edge.start("loop", "sha256sum /dev/zero"))
        .collect();
    std::thread::sleep(Duration::from_secs(20));
    report.add(
        "Healthy VIPs withdrawn in 20 s",
        "VIPs",
        case.name,
        bird.changes("edge").1 as f64,
    );

    site.service.fail("/web");
    let failed_at = Instant::now();
    wait_until("the dead service's withdrawal", || {
        !bird.ask("show route 198.51.100.10/32").contains("edge")
    });
    report.add(
        "A dead service to its withdrawal, after three probes a second apart",
        "ms",
        case.name,
        milliseconds(failed_at.elapsed()),
    );

    let page = felis.http("GET /metrics").body;
    let sum = |part: &str| -> f64 {
        let lines = page.lines().filter(|line| {
            line.starts_with("felis_check") && line.contains(part) && !line.contains("\"web\"")
        });
        lines
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    };
    report.add(
        "Probes of healthy services that failed",
        "probes",
        case.name,
        sum("result=\"fail\""),
    );
    report.add(
        "Share of their turns that checks had",
        "%",
        case.name,
        100.0 * sum("pace_ratio"),
    );
}

/// A control group of the benchmark's own, in either version of that interface.
struct Quota(PathBuf);

impl Quota {
    fn new() -> Self {
        let root = Path::new("/sys/fs/cgroup");
        let parent = Some(root.join("cpu"))
            .filter(|old| old.exists())
            .unwrap_or(root.into());
        let group = parent.join(format!("felis-bench-{}", std::process::id()));
        fs::create_dir(&group).expect("a control group");
        Self(group)
    }

    fn impose(&self, process: u32, share_of_a_core: f64) {
        let file = Some(self.0.join("cpu.max"))
            .filter(|new| new.exists())
            .unwrap_or(self.0.join("cpu.cfs_quota_us"));
        fs::write(file, format!("{:.0}", share_of_a_core * 100_000.0)).expect("a quota");
        fs::write(self.0.join("cgroup.procs"), process.to_string()).expect("our own process");
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).ok();
    }
}
