//! `%{NAME}` and `%{file:PATH}` placeholders.
#![no_main]

use felis::config::document::placeholder::{Placeholder, expand};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lacks_a_path = false;
    let restored = expand(text, |placeholder| match placeholder {
        Placeholder::Variable(name) => format!("%{{{name}}}"),
        Placeholder::File(path) => {
            lacks_a_path |= path.is_empty();
            format!("%{{file:{path}}}")
        }
    });
    assert!(text.contains("%%{") || lacks_a_path || restored == text);
});
