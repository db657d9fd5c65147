//! `checks_policy` and `withdraw_unless`: how a VIP's checks combine into one verdict.

use std::iter::Peekable;

use super::{limits, reader::suggestion};

/// A condition on checks, which it knows by their position.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expression {
    Check(usize),
    Not(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
}

impl Expression {
    pub const ALWAYS: Self = Self::All(Vec::new());
    pub const NEVER: Self = Self::Any(Vec::new());

    /// Compiles `all`, `any` or an expression over `names`.
    pub fn compile(text: &str, names: &[&str]) -> Result<Self, String> {
        Self::compile_with(text, names, None)
    }

    /// Like `compile`, where the check at `required` must be healthy too, and does not count for
    /// `any`.
    pub(super) fn compile_with(
        text: &str,
        names: &[&str],
        required: Option<usize>,
    ) -> Result<Self, String> {
        let mut terms = vec![Self::parse(text, names, required)?];
        terms.extend(required.map(Self::Check));
        Ok(Self::join(Self::All, terms))
    }

    fn parse(text: &str, names: &[&str], left_out: Option<usize>) -> Result<Self, String> {
        let positions = (0..names.len()).filter(|position| Some(*position) != left_out);
        let every = || positions.map(Self::Check).collect();
        match text.trim().to_ascii_lowercase().as_str() {
            "all" => return Ok(Self::join(Self::All, every())),
            "any" => return Ok(Self::join(Self::Any, every())),
            _ if text.len() > 1 << 16 => {
                return Err("past the limit of 64 KiB for an expression".into());
            }
            _ => {}
        }
        let mut parser = Parser {
            tokens: tokens(text).peekable(),
            names,
        };
        let expression = parser.any(0)?;
        parser.tokens.next().map_or(Ok(expression), |token| {
            Err(format!("expected `&&` or `||` before `{token}`"))
        })
    }

    /// The expression as a file would spell it, given the names of the checks in order.
    pub fn spell(&self, names: &[&str]) -> String {
        let operand = |term: &Self| match term {
            Self::All(_) | Self::Any(_) => format!("({})", term.spell(names)),
            _ => term.spell(names),
        };
        let join =
            |terms: &[Self], operator| terms.iter().map(operand).collect::<Vec<_>>().join(operator);
        match self {
            Self::Check(position) => names.get(*position).copied().unwrap_or_default().into(),
            Self::Not(inner) => format!("!{}", operand(inner)),
            Self::All(terms) => join(terms, " && "),
            Self::Any(terms) => join(terms, " || "),
        }
    }

    /// The verdict, or `None` while the result depends on a check that has no verdict. `check` is
    /// told whether its answer is about to be negated.
    pub fn evaluate(&self, check: &impl Fn(usize, bool) -> Option<bool>) -> Option<bool> {
        self.value(check, false)
    }

    fn value(&self, check: &impl Fn(usize, bool) -> Option<bool>, negated: bool) -> Option<bool> {
        let (terms, decisive) = match self {
            Self::Check(position) => return check(*position, negated),
            Self::Not(inner) => return inner.value(check, !negated).map(|value| !value),
            Self::All(terms) => (terms, false),
            Self::Any(terms) => (terms, true),
        };
        let mut result = Some(!decisive);
        for term in terms {
            match term.value(check, negated) {
                Some(value) if value == decisive => return Some(decisive),
                Some(_) => {}
                None => result = None,
            }
        }
        result
    }

    /// Joins terms in a canonical form, so that a reload sees no change in a mere reordering.
    fn join(operator: fn(Vec<Self>) -> Self, mut terms: Vec<Self>) -> Self {
        terms.sort();
        terms.dedup();
        if terms.len() == 1 {
            terms.remove(0)
        } else {
            operator(terms)
        }
    }
}

fn tokens(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        text = text.trim_start();
        let length = match text.as_bytes() {
            [] => return None,
            [b'&', b'&', ..] | [b'|', b'|', ..] => 2,
            _ => text
                .find(|c: char| c.is_whitespace() || "()!&|".contains(c))
                .unwrap_or(text.len())
                .max(1),
        };
        let (token, rest) = text.split_at(length);
        text = rest;
        Some(token)
    })
}

struct Parser<'a, I: Iterator> {
    tokens: Peekable<I>,
    names: &'a [&'a str],
}

impl<'a, I: Iterator<Item = &'a str>> Parser<'a, I> {
    fn take(&mut self, symbol: &str, word: &str) -> bool {
        self.tokens
            .next_if(|token| *token == symbol || token.eq_ignore_ascii_case(word))
            .is_some()
    }

    fn any(&mut self, depth: usize) -> Result<Expression, String> {
        let mut terms = vec![self.all(depth)?];
        while self.take("||", "or") {
            terms.push(self.all(depth)?);
        }
        Ok(Expression::join(Expression::Any, terms))
    }

    fn all(&mut self, depth: usize) -> Result<Expression, String> {
        let mut terms = vec![self.term(depth)?];
        while self.take("&&", "and") {
            terms.push(self.term(depth)?);
        }
        Ok(Expression::join(Expression::All, terms))
    }

    fn term(&mut self, depth: usize) -> Result<Expression, String> {
        if depth > limits::DEPTH {
            return Err(limits::TOO_DEEP.into());
        }
        if self.take("!", "not") {
            return Ok(Expression::Not(self.term(depth + 1)?.into()));
        }

        match self.tokens.next() {
            None => Err("the expression ends where a check's name should be".into()),
            Some("(") => {
                let inner = self.any(depth + 1)?;
                if self.tokens.next() == Some(")") {
                    Ok(inner)
                } else {
                    Err("a bracket is not closed".into())
                }
            }
            Some(name) => self
                .names
                .iter()
                .position(|known| *known == name)
                .map(Expression::Check)
                .ok_or_else(|| {
                    let suggestion = suggestion(name, self.names.iter().copied());
                    format!("this VIP has no check named `{name}`{suggestion}")
                }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: &[&str] = &["db-1", "maintenance", "web"];

    fn verdict(text: &str, checks: [Option<bool>; 3]) -> Option<bool> {
        Expression::compile(text, NAMES)
            .unwrap()
            .evaluate(&|position, _| checks[position])
    }

    #[test]
    fn operator_precedence() {
        let checks = [Some(true), Some(false), Some(false)];
        assert_eq!(verdict("db-1 || maintenance && web", checks), Some(true));
        assert_eq!(
            verdict("(db-1 OR maintenance) and web", checks),
            Some(false)
        );
        assert_eq!(verdict("not web&&!maintenance", checks), Some(true));
    }

    #[test]
    fn unknown_check_gives_no_verdict() {
        assert_eq!(
            verdict("web && !maintenance", [None, None, Some(true)]),
            None
        );
        assert_eq!(
            verdict("web && !maintenance", [None, None, Some(false)]),
            Some(false)
        );
        assert_eq!(verdict("ANY", [None, None, Some(true)]), Some(true));
        assert_eq!(verdict("all", [Some(true), None, Some(true)]), None);
    }

    #[test]
    fn mistakes_are_named() {
        let error = |text: &str| Expression::compile(text, NAMES).unwrap_err();
        assert_eq!(
            error("wbe"),
            "this VIP has no check named `wbe`; the nearest is `web`"
        );
        assert_eq!(error("web & db-1"), "expected `&&` or `||` before `&`");
        assert_eq!(error("(web"), "a bracket is not closed");
        assert_eq!(error(&"(".repeat(9999)), limits::TOO_DEEP);
    }
}
