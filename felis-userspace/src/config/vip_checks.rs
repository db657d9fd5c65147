//! A VIP's checks, its own and top-level ones, and the expressions over them.

use std::sync::Arc;

use super::{
    check::{Check, CheckedVip, GivenCheck, Verify},
    document::{Node, Span},
    expression::Expression,
    limits,
    reader::{Reader, Value},
    top_level_checks::TopLevelChecks,
    value::{At, Name},
};

/// An item of a VIP's `checks`.
pub(super) enum CheckItem {
    Own(GivenCheck),
    TopLevel(At<Name>),
}

impl CheckItem {
    pub fn span(&self) -> Span {
        match self {
            Self::Own(given) => given.table.name.span,
            Self::TopLevel(name) => name.span,
        }
    }
}

impl Value for CheckItem {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        if node.raw().is_some() {
            At::read(node, reader).map(Self::TopLevel)
        } else {
            GivenCheck::read(node, reader).map(Self::Own)
        }
    }

    fn schema() -> serde_json::Value {
        let mut schema = GivenCheck::schema();
        schema["type"] = serde_json::json!(["object", "null", "string"]);
        schema
    }
}

#[derive(Default)]
pub(super) struct VipChecks {
    /// The checks, in order of name.
    pub checks: Vec<Arc<Check>>,
    /// The position of the check that felis has added, because the VIP needs its addresses and
    /// some of its checks cannot look for them.
    guard_check: Option<usize>,
}

impl VipChecks {
    /// Resolves a VIP's checks. `None` if any has an error.
    pub fn resolve(
        items: Vec<CheckItem>,
        vip: &CheckedVip,
        top_level: &mut TopLevelChecks,
        verify: Verify,
        reader: &mut Reader,
    ) -> Option<Self> {
        if let Some(excess) = items.get(limits::CHECKS_PER_VIP) {
            return reader.refuse(excess.span(), "past the limit of 32 checks for a VIP");
        }
        let first_span = items.first()?.span();
        let wanted = items.len();
        let mut checks: Vec<Arc<Check>> = Vec::with_capacity(wanted);
        for item in items {
            let span = item.span();
            let check = match item {
                CheckItem::Own(given) => given.resolve(Some(vip), verify, reader).map(Arc::new),
                CheckItem::TopLevel(name) => top_level.get(&name, reader),
            };
            if let Some(check) = check {
                add(&mut checks, check, span, reader);
            }
        }
        if checks.len() < wanted {
            return None;
        }

        let mut guard_check = None;
        if let Some(guard) = &vip.guard
            && !checks.iter().all(|check| check.has_own_probe())
        {
            let check = Arc::new(Check::of_guard(guard.clone()));
            guard_check = Some(add(&mut checks, check, first_span, reader));
        }
        Some(Self {
            checks,
            guard_check,
        })
    }

    /// Compiles an expression, which is false without the VIP's addresses, whichever checks it
    /// names.
    pub fn compile(&self, text: &str, span: Span, reader: &mut Reader) -> Option<Expression> {
        let names: Vec<_> = self.checks.iter().map(|check| &*check.name).collect();
        reader.accept(
            span,
            Expression::compile_with(text, &names, self.guard_check),
        )
    }
}

/// Inserts a check in order of name, and returns its position.
fn add(checks: &mut Vec<Arc<Check>>, check: Arc<Check>, span: Span, reader: &mut Reader) -> usize {
    let name = &check.name;
    let position = checks.partition_point(|other| other.name < *name);
    if checks
        .get(position)
        .is_some_and(|other| other.name == *name)
    {
        reader.error(
            span,
            format!("this VIP has two checks named `{name}`; give each its own `name`"),
        );
    }
    checks.insert(position, check);
    position
}
