//! The samples in the manual, so that the tests run what it shows.

use std::path::Path;

/// The fenced blocks of a document whose opening line, after the backticks, starts with `info`.
pub fn samples(document: &Path, info: &str) -> Vec<String> {
    let text = std::fs::read_to_string(document).expect("a document");
    let blocks = text
        .split("```")
        .skip(1)
        .step_by(2)
        .filter(|block| block.starts_with(info));
    blocks
        .filter_map(|block| Some(block.split_once('\n')?.1.to_owned()))
        .collect()
}

/// A configuration from the page on routers.
pub fn documented(info: &str) -> String {
    samples(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/routers.md"),
        info,
    )
    .remove(0)
}
