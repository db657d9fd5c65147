//! What the events say of blocks.

use crate::{
    dataplane::Blocks,
    status::blocks::BlockRequest,
    text::{count, one_line, some_of},
};

#[derive(Clone, Copy)]
pub(super) enum BlockEnd<'a> {
    Expired,
    Lifted { by: Option<&'a str> },
}

pub(super) fn blocked(request: &BlockRequest, by: Option<&str>) -> String {
    let prefixes = some_of(request.prefixes.iter().map(|prefix| prefix.0.to_string()));
    let duration = request.duration.in_words();
    let what = format!("blocked {prefixes} {duration}{}", by_whom(by));
    match request.reason.as_deref() {
        None | Some("") => what,
        Some(reason) => format!("{what}: {}", one_line(reason)),
    }
}

pub(super) fn ended(blocks: &Blocks, ending: BlockEnd, dropped: Option<u64>) -> String {
    let prefixes = some_of(blocks.iter().map(|(_, prefix, _)| prefix.to_string()));
    let what = match ending {
        BlockEnd::Expired => format!("the block of {prefixes} has ended"),
        BlockEnd::Lifted { by } => format!("the block of {prefixes} was lifted{}", by_whom(by)),
    };
    match dropped.and_then(|sum| sum.try_into().ok()) {
        Some(sum) => format!("{what}, after dropping {}", count(sum, "packet")),
        None => what,
    }
}

fn by_whom(by: Option<&str>) -> String {
    by.map_or(String::new(), |by| format!(" by {}", one_line(by)))
}
