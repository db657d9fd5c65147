//! What every check has, whatever its type.

use std::{sync::Arc, time::Duration};

use super::{
    scope::{AddressGuard, CheckedVip, Scope},
    types::{CheckSpec, CheckType, with_check_types},
};
use crate::config::{
    Name,
    declare::table,
    document::Span,
    limits,
    reader::Reader,
    value::{Ignored, Number, Scalar, same_word},
};

/// A check's whole definition. Two that are equal measure the same thing in the same way.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub name: Name,
    pub interval: Duration,
    pub timeout: Duration,
    pub rise: u32,
    pub fall: u32,
    pub detailed_metrics: bool,
    pub guard: Option<Arc<AddressGuard>>,
    pub spec: CheckSpec,
}

/// Its one fraction is never NaN. With `Eq`, two `Arc`s of one check compare without reading it.
impl Eq for Check {}

/// A type, with a word of its own for those that pathosd has and felis has not.
pub(in crate::config) struct Supported(CheckType);

impl Scalar for Supported {
    fn parse(text: &str) -> Result<Self, String> {
        match ["sql", "kafka"].iter().find(|name| same_word(name, text)) {
            Some(name) => Err(format!(
                "felis has no `{name}` check; use `tcp`, or `exec` with the service's own client"
            )),
            None => CheckType::parse(text).map(Self),
        }
    }

    fn schema() -> serde_json::Value {
        <CheckType as Scalar>::schema()
    }
}

/// Tries to build a check's probe, so that one that cannot be built is an error with a line.
pub type Verify<'a> = &'a mut dyn FnMut(&Check) -> Result<(), Unbuildable>;

/// A probe cannot be built because of one of its keys.
#[derive(Debug, thiserror::Error)]
#[error("{key}: {reason}")]
pub struct Unbuildable {
    pub key: &'static str,
    pub reason: String,
}

/// A table that was given for one type of check.
struct GivenTable {
    name: &'static str,
    span: Span,
}

macro_rules! declare_check_table {
    ($(#[doc = $doc:literal] $name:ident: $table:ident => $spec:ident,)*) => {
        table!(CheckTable {
            /// What to probe with. Its keys go in the table of the same name.
            r#type: Supported = required,
            /// Default: the type.
            name: Name,
            /// From 10ms. Default 1s.
            interval: Duration,
            /// For the whole probe; less than the interval. Default 100ms.
            timeout: Duration,
            /// Passes in a row that make it healthy. Default 1.
            rise: Number<u32, 1, 10_000>,
            /// Failures in a row that make it unhealthy. Default 3.
            fall: Number<u32, 1, 10_000>,
            /// Export this check's own latency, and what its type knows.
            detailed_metrics: bool,
            $(#[doc = $doc] $name: Box<super::$name::$table>,)*
            /// pathosd's; felis has no such check.
            sql: Ignored,
            /// pathosd's; felis has no such check.
            kafka: Ignored,
        });

        impl CheckTable {
            fn given_tables(&self) -> impl Iterator<Item = GivenTable> {
                let tables = [
                    $((stringify!($name), self.$name.given_at()),)*
                    ("sql", self.sql.given_at()),
                    ("kafka", self.kafka.given_at()),
                ];
                tables.into_iter().filter_map(|(name, span)| Some(GivenTable { name, span: span? }))
            }

            /// Resolves the table of this type.
            fn take_spec(
                &mut self,
                kind: CheckType,
                scope: &mut Scope,
                reader: &mut Reader,
            ) -> Option<CheckSpec> {
                Some(match kind {
                    $(CheckType::$spec => {
                        let table = self.$name.take().or_empty(reader)?;
                        CheckSpec::$spec(Arc::new(table.resolve(scope, reader)?))
                    })*
                })
            }
        }
    };
}

with_check_types!(declare_check_table);

impl CheckTable {
    pub fn resolve(
        mut self,
        vip: &CheckedVip,
        verify: Verify,
        reader: &mut Reader,
    ) -> Option<Check> {
        let (interval, timeout) = self.timing(reader);
        let kind = self.r#type.value.as_ref()?.0;
        let type_name = kind.as_str();
        for GivenTable { name, span } in self.given_tables() {
            if name != type_name {
                let message =
                    format!("a `{name}` table does not belong in a check of type `{type_name}`");
                reader.error(span, message);
            }
        }

        let mut scope = Scope::new(vip, timeout);
        let spec = self.take_spec(kind, &mut scope, reader)?;
        let check = Check {
            name: self.name.value.unwrap_or_else(|| type_name.into()),
            interval,
            timeout,
            rise: self.rise.or(Number(1)).0,
            fall: self.fall.or(Number(3)).0,
            detailed_metrics: self.detailed_metrics.is_on(),
            guard: vip.guard.clone(),
            spec,
        };

        if let Err(error) = verify(&check) {
            let span = scope.span_of(error.key).unwrap_or(self.span);
            reader.error(span, error.to_string());
        }
        Some(check)
    }

    fn timing(&self, reader: &mut Reader) -> (Duration, Duration) {
        let interval = self.interval.value.unwrap_or(Duration::from_secs(1));
        let timeout = self.timeout.value.unwrap_or(Duration::from_millis(100));
        if interval < limits::SHORTEST_INTERVAL {
            reader.error(
                self.interval.span,
                "below the limit of 10ms for an interval",
            );
        } else if timeout < Duration::from_millis(1) {
            reader.error(self.timeout.span, "a timeout is at least 1ms");
        } else if timeout >= interval && !self.interval.is_wrong() && !self.timeout.is_wrong() {
            let span = if self.timeout.given {
                self.timeout.span
            } else {
                self.interval.span
            };
            reader.error(
                span,
                format!("`timeout` ({timeout:?}) must be less than `interval` ({interval:?})"),
            );
        }
        (interval, timeout)
    }
}
