//! `checks_policy` expressions.
#![no_main]

use felis::config::Expression;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(expression) = Expression::compile(text, &["a", "b", "é"]) {
        // A verdict that is given while a check is unknown holds whatever that check turns out to
        // say.
        let with = |unknown| expression.evaluate(&|at, _| [Some(true), Some(false), unknown][at]);
        assert!(with(None).is_none() || [with(Some(true)), with(Some(false))] == [with(None); 2]);
    }
});
