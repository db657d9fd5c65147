//! Plays a recorded predecessor to a real successor.

use std::{
    collections::BTreeSet,
    fs,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    time::Instant,
};

use felis::{
    clock::Moment,
    daemon::HandoverSocket,
    host::{Channel, MemoryFile, descriptors::FdTransfer},
};
use felis_lab::{Felis, TIMEOUT, wait_for};
use serde_json::{Value, json};

use super::is_being_recorded;

/// The fields that hold readings of the monotonic clock.
const MOMENTS: [&str; 15] = [
    "at",
    "heard",
    "recovered_at",
    "until",
    "started",
    "since",
    "finished_at",
    "evidence_at",
    "withdrawn_at",
    "heard_at",
    "keepalive_at",
    "stalled_since",
    "sent_at",
    "has_session_since",
    "unheld",
];

/// Takes a live daemon's descriptors as a successor would, and passes them on to a real one with
/// the recorded state in place of the live one. Returns what was said. If the release is being
/// recorded, the live state is written to `path` first.
pub fn replay(felis: &mut Felis, path: &Path) -> Value {
    let socket = HandoverSocket::of_socket(&felis.host.path("felis.sock")).unwrap();
    let pid = rustix::process::Pid::from_raw(felis.process.id().cast_signed()).unwrap();
    let process = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).unwrap();
    let (live, descriptors) = felis.host.enter(|| take_from(&socket));
    felis.process.wait();

    if is_being_recorded(path.parent().unwrap()) {
        let lines = live
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, value)| format!("\"{key}\": {value}"));
        fs::write(
            path,
            format!("{{\n{}\n}}\n", lines.collect::<Vec<_>>().join(",\n")),
        )
        .unwrap();
    }
    let mut said: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let by = live["now"].as_i64().unwrap() - said["now"].as_i64().unwrap();
    shift(&mut said, false, by);
    // These name this lab's inodes and interfaces.
    for (message, key) in [
        ("offer", "holdings"),
        ("offer", "interfaces"),
        ("routing", "holdings"),
    ] {
        let [recorded, offered] = [&said, &live].map(|side| shape(&side[message]["Ok"][key]));
        assert!(
            recorded.is_subset(&offered),
            "{key}: {:?}",
            &recorded - &offered
        );
        said[message]["Ok"][key] = live[message]["Ok"][key].clone();
    }

    let first_socket = HandoverSocket::of_file(&felis.host.path("state")).unwrap();
    let holdings = live["routing"]["Ok"]["holdings"].as_array().unwrap();
    let position = holdings
        .iter()
        .position(|name| name["door"] == first_socket.name)
        .unwrap();
    let listener = descriptors[position].try_clone().unwrap();
    felis.process = felis.start_successor("");
    give(&listener, &said, descriptors, &process);
    felis.process.wait_for_log("started with");
    said
}

fn receive(channel: &Channel) -> (Value, Vec<OwnedFd>) {
    let message = channel.receive(Instant::now() + TIMEOUT).unwrap();
    (message.body.read().unwrap(), message.fds)
}

/// Returns all that the daemon said, and all that it held.
fn take_from(socket: &HandoverSocket) -> (Value, Vec<OwnedFd>) {
    let channel = Channel::connect(&socket.name).unwrap().unwrap();
    let (greeting, _) = receive(&channel);
    let (offer, fds) = receive(&channel);
    let recordings = fds
        .into_iter()
        .skip(1)
        .map(|file| MemoryFile::from(file).read().unwrap());
    let recordings: Vec<Value> = recordings.collect();
    channel.send(&"prepared", &[]).unwrap();
    let (node, _) = receive(&channel);
    loop {
        channel.send(&"ready", &[]).unwrap();
        let (routing, mut transfer) = receive(&channel);
        if let Some(descriptors) = FdTransfer::from(transfer.remove(0)).claim().unwrap() {
            let now = Moment::from(Instant::now());
            let said = json!({ "now": now, "greeting": greeting, "offer": offer, "recordings": recordings, "node": node, "routing": routing });
            return (said, descriptors);
        }
    }
}

/// Moves the moments of another boot into this one.
fn shift(value: &mut Value, is_moment: bool, by: i64) {
    match value {
        Value::Number(number) if is_moment => *value = json!(number.as_i64().unwrap() + by),
        Value::Array(items) => items.iter_mut().for_each(|item| shift(item, is_moment, by)),
        Value::Object(fields) => {
            for (key, field) in fields {
                shift(field, is_moment || MOMENTS.contains(&&**key), by);
            }
        }
        _ => {}
    }
}

fn give(socket: &OwnedFd, said: &Value, descriptors: Vec<OwnedFd>, process: &OwnedFd) {
    let channel = wait_for("the successor", || Channel::accept(socket).ok());
    channel.send(&said["greeting"], &[]).unwrap();
    let recordings: Vec<_> = said["recordings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| MemoryFile::of(one).unwrap())
        .collect();
    let fds: Vec<_> = [process.as_fd()]
        .into_iter()
        .chain(recordings.iter().map(AsFd::as_fd))
        .collect();
    channel.send(&said["offer"], &fds).unwrap();
    assert_eq!(receive(&channel).0, "prepared");
    channel.send(&said["node"], &[]).unwrap();
    assert_eq!(receive(&channel).0, "ready");
    let transfer =
        FdTransfer::offer(&descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>()).unwrap();
    channel.send(&said["routing"], &[transfer.as_fd()]).unwrap();
    assert_eq!(receive(&channel).0, "taken");
    drop(descriptors);
}

/// Each value with the way to it, without digits.
fn shape(value: &Value) -> BTreeSet<String> {
    let mut lines = Vec::new();
    match value {
        Value::Object(fields) => {
            for (key, inner) in fields {
                lines.extend(shape(inner).iter().map(|rest| format!("{key}.{rest}")));
            }
        }
        Value::Array(items) => lines.extend(items.iter().flat_map(shape)),
        scalar => lines.push(scalar.to_string()),
    }
    lines
        .iter()
        .map(|line| line.replace(|character: char| character.is_ascii_digit(), ""))
        .collect()
}
