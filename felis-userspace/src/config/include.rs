//! `include`: more files of VIPs and checks, such as one from each role that manages the node.

use std::{collections::BTreeSet, path::PathBuf};

use super::{
    check::GivenCheck,
    declare::table,
    document::{Document, Span},
    limits,
    reader::{Reader, Value},
    value::At,
    vip_set::{VipList, VipSet},
};

table!(IncludedTable {
    /// Checks that VIPs use by name.
    checks: Vec<GivenCheck>,
    /// What to announce.
    vips: VipList,
});

/// Adds the VIPs of every file that a glob matches. A file that several match is read once.
/// `main_keys` are the main file's top-level keys.
pub(super) fn add_vips(
    globs: &[At<String>],
    main_keys: &[&str],
    vips: &mut VipSet,
    reader: &mut Reader,
) {
    for path in matching_files(globs, reader) {
        reader.parse_file(&path, None, |document, reader| {
            add_file(document, main_keys, vips, reader);
            Some(())
        });
    }
}

fn matching_files(globs: &[At<String>], reader: &mut Reader) -> BTreeSet<PathBuf> {
    let mut files = BTreeSet::new();
    for At { value: glob, span } in globs {
        match reader.expand(glob.trim()) {
            Ok(paths) => files.extend(paths),
            Err(error) => reader.error(*span, format!("cannot include this: {error}")),
        }
        if files.len() > limits::INCLUDED_FILES {
            reader.error(*span, "past the limit of 10,000 included files");
            return BTreeSet::new();
        }
    }
    files
}

pub(super) fn add_file(
    document: &Document,
    main_keys: &[&str],
    vips: &mut VipSet,
    reader: &mut Reader,
) {
    // A file that is being rewritten in place must not read as a wish to withdraw its VIPs.
    if document.is_zero_length {
        let message = "the file is empty; remove it, or give it a comment or an empty `vips` list";
        reader.error(Span::default(), message);
    }

    let entries = reader.entries(&document.root).unwrap_or_default();
    let is_section = |name: &str| main_keys.contains(&name) && !IncludedTable::KEYS.contains(&name);
    let misplaced: Vec<_> = entries
        .iter()
        .filter(|entry| entry.key.raw().is_some_and(is_section))
        .collect();
    if misplaced.is_empty()
        && let Some(table) = IncludedTable::read(&document.root, reader)
    {
        vips.add_checks(table.checks, reader);
    }

    for entry in misplaced {
        reader.hide(&entry.value);
        reader.error(
            entry.key.span,
            "this belongs in the main file; an included file holds only `vips` and `checks`",
        );
    }
    vips.add_all(document, reader);
}
