//! `felis import`.

mod healthchecker;
mod metallb;
mod pathosd;

use felis_lab::Host;

use crate::binary;

/// Writes the result to a file, and returns it with the notes.
#[track_caller]
fn import(host: &Host, words: &str, file: &str) -> (String, String) {
    let output = host
        .command(binary())
        .arg("import")
        .args(words.split(' '))
        .output()
        .unwrap();
    let [text, notes] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{notes}");
    host.write(file, &text);
    (text, notes)
}
