//! Regular expressions, and the bound on what they take together.

use std::{collections::HashMap, sync::Arc};

use regex_automata::{
    meta::{BuildError, Regex},
    nfa::thompson::WhichCaptures,
    util::syntax,
};

/// A compiled regular expression, equal to another if they were written alike.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: Arc<str>,
    regex: Arc<Regex>,
}

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn is_match(&self, bytes: &[u8]) -> bool {
        self.regex.is_match(bytes)
    }

    fn compile(text: &str) -> Result<Self, String> {
        if text.len() > 64 << 10 {
            return Err("past the limit of 64 KiB for a regular expression".into());
        }
        // Nothing asks where a match is, and the engines that could tell take the most memory.
        let options = Regex::config()
            .utf8_empty(false)
            .which_captures(WhichCaptures::Implicit)
            .onepass(false)
            .backtrack(false);
        let regex = Regex::builder()
            .configure(options)
            .syntax(syntax::Config::new().utf8(false))
            .build(text);
        Ok(Self {
            text: text.into(),
            regex: Arc::new(regex.map_err(|error| explain(&error))?),
        })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

/// Says why a pattern does not compile. The parser's own message quotes the pattern, which may have
/// come from a secret.
fn explain(error: &BuildError) -> String {
    let Some(syntax_error) = error.syntax_error() else {
        return format!("past the limit of 10 MiB for one compiled regular expression; {ADVICE}");
    };
    let message = syntax_error.to_string();
    let cause = message.lines().last().unwrap_or_default();
    format!(
        "not a regular expression: {}",
        cause.trim_start_matches("error: ")
    )
}

const ADVICE: &str =
    r"`\w` and its like cover all of Unicode, unless the pattern starts with `(?-u)`";

/// Every pattern of a configuration, by its text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Patterns(HashMap<Arc<str>, Pattern>);

/// Compiles each pattern of a configuration once.
#[derive(Default)]
pub(super) struct PatternCompiler<'a> {
    compiled: Patterns,
    running: Option<&'a Patterns>,
    bytes: usize,
}

impl<'a> PatternCompiler<'a> {
    const MAX_BYTES: usize = 64 << 20;
    /// What each pattern may take without it counting, so that every VIP can have a plain one of
    /// its own.
    const FREE_BYTES: usize = 8 << 10;

    /// Takes from `running` what it has, instead of compiling it again.
    pub fn reuse(&mut self, running: &'a Patterns) {
        self.running = Some(running);
    }

    pub fn compile(&mut self, text: &str) -> Result<Pattern, String> {
        if let Some(known) = self.compiled.0.get(text) {
            return Ok(known.clone());
        }
        self.ensure_room()?;
        let pattern = match self.running.and_then(|running| running.0.get(text)) {
            Some(running) => running.clone(),
            None => Pattern::compile(text)?,
        };
        self.bytes += pattern
            .regex
            .memory_usage()
            .saturating_sub(Self::FREE_BYTES);
        self.ensure_room()?;
        self.compiled
            .0
            .insert(pattern.text.clone(), pattern.clone());
        Ok(pattern)
    }

    fn ensure_room(&self) -> Result<(), String> {
        if self.bytes > Self::MAX_BYTES {
            return Err(format!(
                "past the limit of 64 MiB for all regular expressions together; {ADVICE}"
            ));
        }
        Ok(())
    }

    pub fn take(&mut self) -> Patterns {
        std::mem::take(&mut self.compiled)
    }
}
