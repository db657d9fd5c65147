//! What each release offered, and what its stored files meant, must hold in every later build.
//!
//! `tests/released` has a folder for each release. Its `.txt` files are records, one fact a line. A
//! build passes if every recorded fact is still true, so it may add and may not take away. To
//! record a release, make its folder with the fixtures in it, and run these tests with
//! `FELIS_RECORD` set to the folder's name.

mod conversation;
mod field_names;
mod meaning;
mod outputs;
mod stored;
mod surface;
mod take_over;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use felis_lab::{TIMEOUT, wait_for};

use crate::repository;

pub type Facts = BTreeSet<String>;

fn is_being_recorded(path: &Path) -> bool {
    std::env::var_os("FELIS_RECORD").as_deref() == path.file_name()
}

/// The folders of the releases that have a file of this name.
fn releases_with(file: &str) -> Vec<PathBuf> {
    let folders = fs::read_dir(repository().join("tests/released")).unwrap();
    let mut folders: Vec<_> = folders.map(|entry| entry.unwrap().path()).collect();
    folders.retain(|folder| folder.join(file).exists() || is_being_recorded(folder));
    assert!(!folders.is_empty(), "no release has a {file}");
    folders
}

/// Fails unless `observe` comes to give every fact in any release's record of this name.
#[track_caller]
pub fn assert_still_offered(record: &str, mut observe: impl FnMut() -> Facts) {
    for release in releases_with(&format!("{record}.txt")) {
        assert_still_true(&release, record, &mut observe);
    }
}

/// Fails unless `observe` comes to give every fact in the release's record of this name.
#[track_caller]
fn assert_still_true(release: &Path, record: &str, mut observe: impl FnMut() -> Facts) {
    let path = release.join(format!("{record}.txt"));
    if is_being_recorded(release) {
        fs::write(&path, Vec::from_iter(observe()).join("\n") + "\n").unwrap();
    }
    let recorded = fs::read_to_string(&path).unwrap();
    let mut missing: Facts = recorded.lines().map(String::from).collect();
    assert!(!missing.is_empty(), "{} is empty", path.display());

    let deadline = Instant::now() + TIMEOUT / 3;
    wait_for("the recorded facts", || {
        missing = &missing - &observe();
        (missing.is_empty() || Instant::now() > deadline).then_some(())
    });
    assert!(
        missing.is_empty(),
        "these facts of {} no longer hold: {missing:#?}",
        path.display()
    );
}
