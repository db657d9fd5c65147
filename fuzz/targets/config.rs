//! Whole files, in both formats.
#![no_main]

use felis::config::{Context, parse};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for name in ["felis.toml", "felis.yaml"] {
        let context = Context {
            environment: &|name| (name.len() > 1).then(|| "7".into()),
            running: None,
            verify: &mut |_| Ok(()),
        };
        if let Err(invalid) = parse(name.as_ref(), bytes, context) {
            assert!(!invalid.errors.is_empty(), "refused with no reason");
            assert!(
                !invalid
                    .illustrated()
                    .contains(|c: char| c.is_control() && c != '\n')
            );
        }
    }
});
