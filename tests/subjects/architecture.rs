//! `docs/architecture.md` against the code.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::repository;

const HELPERS: [&str; 3] = ["clock", "sync", "text"];

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

fn source(path: &Path) -> String {
    if path.is_dir() {
        entries(path).map(|path| source(&path)).collect()
    } else {
        fs::read_to_string(path).unwrap()
    }
}

/// The modules that follow `crate::`, alone or in braces.
fn imports(source: &str) -> BTreeSet<&str> {
    let mut found = BTreeSet::new();
    for path in source.split("crate::").skip(1) {
        let mut depth = 0;
        let mut starts = vec![0];
        for (at, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => starts.push(at + 1),
                _ => {}
            }
        }
        found.extend(starts.iter().filter_map(|at| {
            path[*at..]
                .trim_start()
                .split(|c: char| !c.is_ascii_lowercase())
                .next()
        }));
    }
    found
}

fn quoted(cell: &str) -> BTreeSet<&str> {
    cell.split('`').skip(1).step_by(2).collect()
}

#[test]
fn each_module_imports_just_what_the_map_says() {
    let map = fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let rows = map
        .lines()
        .skip_while(|line| !line.starts_with("| Module"))
        .take_while(|line| line.starts_with('|'));
    let rows: Vec<Vec<_>> = rows
        .map(|row| row.split('|').map(quoted).collect())
        .collect();
    for directory in entries(&repository().join("felis-userspace/src")).filter(|path| path.is_dir())
    {
        let module = directory.file_name().unwrap().to_str().unwrap();
        let source = source(&directory);
        let mut imported = imports(&source);
        imported.retain(|name| !name.is_empty() && *name != module && !HELPERS.contains(name));
        assert_eq!(
            rows.iter()
                .find(|row| row[1].contains(module))
                .map(|row| &row[3]),
            Some(&imported),
            "{module}"
        );
    }
}
