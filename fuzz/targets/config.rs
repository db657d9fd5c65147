//! Whole files, in every format.
#![no_main]

use felis::config::{Context, InMemory, load};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for name in ["felis.toml", "felis.yaml", "felis.json"] {
        let mut inputs = InMemory::default();
        inputs.variables.insert("N".into(), "7".into());
        // The same bytes are there to be included, and to be read as a secret.
        for path in [name, "a.toml", "a"] {
            inputs.files.insert(path.into(), bytes.into());
        }

        let context = Context {
            inputs: &mut inputs,
            format: None,
            running: None,
            verify: &mut |_| Ok(()),
        };
        if let Err(invalid) = load(name.as_ref(), context) {
            assert!(!invalid.errors.is_empty(), "refused with no reason");
            assert!(
                !invalid
                    .illustrated()
                    .contains(|c: char| c.is_control() && c != '\n')
            );
        }
    }
});
