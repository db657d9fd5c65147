//! Whatever goes wrong, one daemon holds everything or nothing is held.

use felis_lab::{Bird, Felis, Process, Signal, Site, wait_eq, wait_for, wait_until};

use super::record_of;
use crate::{HEAD, assert_has, binary, start};

pub fn file() -> String {
    // With no hold time, only a socket that closes takes the routes away.
    format!(
        "bgp.hold_time = '0s'\n{HEAD}{}",
        Site::constant_vip("web", "198.51.100.10")
    )
}

pub fn start_and_announce(site: &Site, bird: &Bird) -> Felis {
    let felis = start(site, &file());
    wait_eq(|| bird.count("edge"), 1);
    felis
}

#[track_caller]
pub fn assert_holds_everything(felis: &Felis, bird: &Bird) {
    assert!(felis.host.has_xdp("eth0"));
    let (updates, _) = bird.changes("edge");
    for (command, more) in [("drain", 1), ("undrain", 2)] {
        felis.cli(command).expect(0, "drained");
        wait_eq(|| bird.changes("edge"), (updates + more, 0));
    }
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
}

#[track_caller]
fn wait_until_nothing_is_held(site: &Site, bird: &Bird) {
    wait_eq(
        || (bird.count("edge"), site.edge.has_xdp("eth0")),
        (0, false),
    );
}

#[track_caller]
pub fn assert_refused(mut successor: Process, code: i32, words: &str) {
    assert_eq!(successor.wait().code(), Some(code));
    assert_has(successor.log(), words);
}

/// Gives the successor a signal at the nth such call of its main thread, which is the one that
/// talks.
fn tripped(call: &str, signal: &str, nth: u32) -> String {
    format!("strace -D -o trace -e trace={call} -e inject={call}:signal={signal}:when={nth}")
}

#[test]
fn failed_successor_changes_nothing() {
    let site = Site::new();
    let bird = site.bird();
    let mut felis = start_and_announce(&site, &bird);
    let before = record_of(&bird, "edge");

    for (keys, code, words) in [
        ("typo = 1", 2, "typo"),
        (
            "api.listen = '127.0.0.1:80'",
            1,
            "cannot listen on 127.0.0.1:80",
        ),
        ("xdp.interfaces = ['eth9']", 1, "there is no interface eth9"),
    ] {
        Felis::configure(&site.edge, &format!("{keys}\n{}", file()));
        assert_refused(felis.start_successor(""), code, words);
    }
    Felis::configure(&site.edge, &file());
    // The verifier refuses the program of whoever lacks this.
    let without_perfmon = "setpriv --bounding-set=-perfmon,-sys_admin";
    assert_refused(
        felis.start_successor(without_perfmon),
        1,
        "cannot load the XDP program",
    );
    assert_refused(
        felis.start_successor(&tripped("sendmsg", "INT", 1)),
        1,
        "stopped before taking over",
    );

    std::fs::copy(binary(), site.edge.path("felis")).unwrap();
    let stranger =
        "setpriv --reuid=65534 --regid=65534 --clear-groups ./felis run --take-over -c felis.toml";
    assert_refused(
        site.edge.start("stranger", stranger),
        1,
        "only root or the daemon's own user",
    );

    assert_eq!(record_of(&bird, "edge"), before);
    assert_holds_everything(&felis, &bird);
    assert_eq!(felis.pinned("vips").len(), 1);

    let check = "type = 'exec', interval = '1h', timeout = '20s', \
                 exec.command = ['/run/lab/edge/felis', 'run', '--take-over', '-c', \
                 '/run/lab/edge/felis.toml']";
    felis.reload(&format!(
        "{}[[vips]]\nname = 'sly'\nprefix = '198.51.100.11'\ncheck = {{ {check} }}",
        file()
    ));
    wait_until("the refusal", || {
        felis.vip("sly")["reason"]
            .to_string()
            .contains("that the daemon has started")
    });
    assert!(felis.process.exited().is_none());
}

#[test]
fn no_predecessor() {
    let site = Site::new();
    let bird = site.bird();
    let mut felis = start_and_announce(&site, &bird);
    felis.process.signal(Signal::KILL);
    felis.process.wait();
    wait_until_nothing_is_held(&site, &bird);

    // 0.1.0 holds the lock, and has no hand-over socket.
    let lock = felis::host::lock_directory(&site.edge.path("state")).unwrap();
    assert_refused(
        felis.start_successor(""),
        1,
        "cannot hand over: it is version 0.1.0",
    );
    drop(lock);

    felis.process = felis.start_successor("");
    wait_eq(|| bird.count("edge"), 1);
    assert_eq!(felis.metric("felis_take_overs_total"), Some(0.0));
}

fn is_stopped(site: &Site) -> bool {
    let trace = std::fs::read_to_string(site.edge.path("trace"));
    trace.is_ok_and(|trace| trace.contains("stopped by SIGSTOP"))
}

#[test]
fn a_successor_that_is_killed_or_hangs_at_any_step() {
    let site = Site::new();
    let bird = site.bird();
    let mut felis = start_and_announce(&site, &bird);
    let mut outcomes = std::collections::BTreeSet::new();

    for (call, signal) in [
        ("sendmsg", "KILL"),
        ("recvmsg", "KILL"),
        ("sendmsg", "STOP"),
        ("recvmsg", "STOP"),
    ] {
        for nth in 1.. {
            std::fs::remove_file(site.edge.path("trace")).ok();
            let mut successor = felis.start_successor(&tripped(call, signal, nth));
            let has_started = wait_for("the fault", || {
                let has_tripped = successor.exited().is_some() || is_stopped(&site);
                (has_tripped || successor.log().contains("started with")).then_some(!has_tripped)
            });
            if has_started {
                // It still has the fault ahead of it.
                drop(successor);
                wait_until_nothing_is_held(&site, &bird);
                felis = start_and_announce(&site, &bird);
                break;
            }

            // The old daemon answers again, or ends, once it knows the outcome.
            let has_survived = wait_for("the old daemon's verdict", || {
                let is_out = felis.process.exited().is_some();
                (is_out || answers(&felis)).then_some(!is_out)
            });
            outcomes.insert((signal, has_survived));
            if has_survived {
                assert_holds_everything(&felis, &bird);
            }
            match (signal, has_survived) {
                ("KILL", true) => {}
                ("KILL", false) => {
                    wait_until_nothing_is_held(&site, &bird);
                    felis = start_and_announce(&site, &bird);
                }
                (_, true) => {
                    // The one that hangs must keep nothing alive, now or when it wakes.
                    felis.process.signal(Signal::KILL);
                    wait_until_nothing_is_held(&site, &bird);
                    successor.signal(Signal::CONT);
                    assert_eq!(successor.wait().code(), Some(1));
                    felis = start_and_announce(&site, &bird);
                }
                (_, false) => {
                    successor.signal(Signal::CONT);
                    felis.hand_over_to(successor);
                    assert_holds_everything(&felis, &bird);
                }
            }
        }
    }
    assert_eq!(outcomes.len(), 4, "{outcomes:?}");
}

/// Whether it has no take-over in hand. A reload waits for one that it has.
fn answers(felis: &Felis) -> bool {
    let mut reload = Process::start(
        felis.command("reload --dry-run"),
        felis.host.path("reload.log"),
    );
    wait_for("an answer or the end", || {
        let is_out = std::fs::read_to_string(format!("/proc/{}/stat", felis.process.id()))
            .map_or(true, |stat| stat.contains(") Z"));
        reload
            .exited()
            .map(|status| status.success())
            .or(is_out.then_some(false))
    })
}

#[test]
fn an_old_daemon_that_is_killed_or_hangs_at_any_step() {
    let site = Site::new();
    let bird = site.bird();
    let trip = |felis: &Felis, thread: &str, fault: &str| {
        let call = fault.split(':').next().unwrap();
        // The thread that talks is started for the purpose.
        let target = match thread {
            "any" => format!("-f -p {}", felis.process.id()),
            name => format!("-p {}", felis.process.thread(name)),
        };
        let strace = site.edge.start(
            "strace",
            &format!("strace {target} -e trace={call} -e inject={fault}"),
        );
        strace.wait_for_log("attached");
        strace
    };

    for (thread, fault, is_taken) in [
        ("any", "sendmsg:signal=KILL:when=1", false),
        ("any", "pidfd_open:signal=KILL", false),
        ("any", "sendmsg:signal=KILL:when=2", false),
        ("felis-routing", "sendmsg:signal=KILL:when=1", false),
        ("felis-routing", "sendmsg:signal=KILL:when=2", false),
        ("felis-routing", "sendmsg:signal=KILL:when=3", false),
        ("felis-routing", "ppoll:signal=KILL", true),
        ("felis-routing", "ppoll:signal=STOP", true),
    ] {
        let mut felis = start_and_announce(&site, &bird);
        let _strace = trip(&felis, thread, fault);
        let successor = felis.start_successor("");
        assert!(!felis.process.wait().success(), "{fault}");
        if is_taken {
            successor.wait_for_log("started with");
            felis.process = successor;
            assert_holds_everything(&felis, &bird);
            felis.process.signal(Signal::KILL);
        } else {
            assert_refused(successor, 1, "has gone");
        }
        wait_until_nothing_is_held(&site, &bird);
    }
}

#[test]
fn concurrent_successors() {
    let site = Site::new();
    let bird = site.bird();
    let mut felis = start_and_announce(&site, &bird);
    let before = record_of(&bird, "edge");

    let mut rivals: Vec<_> = (0..4).map(|_| felis.start_successor("")).collect();
    assert_eq!(felis.process.wait().code(), Some(0));
    // One that comes late takes over from the winner in turn.
    wait_until("one to be left", || {
        rivals.retain_mut(|rival| rival.exited().is_none());
        rivals.len() == 1 && rivals[0].log().contains("started with")
    });
    felis.process = rivals.remove(0);
    assert_eq!(record_of(&bird, "edge"), before);

    let pause = || {
        std::fs::remove_file(site.edge.path("trace")).ok();
        let successor = felis.start_successor(&tripped("bpf", "STOP", 1));
        wait_until("it to stop", || is_stopped(&site));
        successor
    };
    let late = pause();
    let reloaded = felis.reload(&format!("logging.level = 'debug'\n{}", file()));
    assert_eq!(reloaded["outcome"], "applied");
    late.signal(Signal::CONT);
    assert_refused(late, 1, "a reload came in between");
    assert_holds_everything(&felis, &bird);

    let late = pause();
    let _flow = felis_lab::Flow::start(
        &site.router,
        "198.51.100.10",
        std::time::Duration::from_millis(5),
    );
    felis.process.signal(Signal::TERM);
    felis.process.wait_for_log("stopping");
    late.signal(Signal::CONT);
    assert_refused(late, 1, "it is stopping");
    assert_eq!(felis.process.wait().code(), Some(0));
    wait_until_nothing_is_held(&site, &bird);
}
