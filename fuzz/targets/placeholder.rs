//! `%{NAME}` placeholders.
#![no_main]

use felis::config::document::placeholder::expand;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let restored = expand(text, |name| format!("%{{{name}}}"));
    assert!(text.contains("%%{") || restored == text);
});
