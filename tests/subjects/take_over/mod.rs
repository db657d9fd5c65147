//! `felis run --take-over`, and `felis restart --dry-run`. `cargo xtask vm` has the rest of that
//! command, which needs systemd.

mod changes;
mod faults;
mod refusals;

mod unseen;

use felis_lab::Bird;

/// What BIRD would show of any flap or UPDATE: when BGP and BFD came up, and how many changes it
/// has had since.
fn record_of(bird: &Bird, protocol: &str) -> (String, (u64, u64)) {
    let mut lines = bird.ask(&format!("show protocols {protocol}"));
    lines += &bird.ask("show bfd sessions");
    // BIRD works the time of day out afresh for each answer, and so may be a millisecond off.
    let words = lines.split_whitespace().filter(|word| !word.contains(':'));
    let log = bird.process.log();
    let drops = log.matches("Received:").count() + log.matches("Error:").count();
    (
        format!("{} and {drops} drops", words.collect::<Vec<_>>().join(" ")),
        bird.changes(protocol),
    )
}
