//! A check as a file gives it: the keys that all types share, and the table of its type.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    common::{Check, Target, Verify},
    confinement,
    redactions::Redactions,
    scope::{CheckedVip, Scope},
    types::{CheckSpec, CheckType, with_check_types},
};
use crate::config::{
    Family, Name,
    declare::table,
    document::{Node, Span},
    host_address, limits,
    reader::{Reader, Value},
    service_spec::ClusterIps,
    value::Number,
};

/// A table that was given for one type of check.
struct GivenTable {
    name: &'static str,
    span: Span,
}

macro_rules! declare_check_table {
    ($(#[doc = $doc:literal] $name:ident: $table:ident => $spec:ident,)*) => {
        table!(CheckTable {
            /// What to probe with. Its keys go in the table of the same name.
            r#type: CheckType = required,
            /// Default: the type. A top-level check must have one.
            name: Name,
            /// From 10ms. Default 1s.
            interval: Duration,
            /// For the whole probe; less than the interval. Default 100ms.
            timeout: Duration,
            /// Passes in a row that make it healthy. Default 1.
            rise: Number<u32, 1, 10_000>,
            /// Failures in a row that make it unhealthy. Default 3.
            fall: Number<u32, 1, 10_000>,
            /// Probe every host prefix of the VIP, or with false only the first. Default: the first of each
            /// family.
            each_address: bool,
            /// Export this check's own latency, and what its type knows.
            detailed_metrics: bool,
            $(#[doc = $doc] $name: Box<super::$name::$table>,)*
        });

        impl CheckTable {
            fn given_tables(&self) -> impl Iterator<Item = GivenTable> {
                let tables = [$((stringify!($name), self.$name.given_at()),)*];
                tables.into_iter().filter_map(|(name, span)| Some(GivenTable { name, span: span? }))
            }

            /// Resolves the table of this type.
            fn spec(
                &self,
                kind: CheckType,
                scope: &mut Scope,
                reader: &mut Reader,
            ) -> Option<CheckSpec> {
                Some(match kind {
                    $(CheckType::$spec => {
                        let table = self.$name.clone().or_empty(reader)?;
                        CheckSpec::$spec(Arc::new(table.resolve(scope, reader)?))
                    })*
                })
            }
        }
    };
}

with_check_types!(declare_check_table);

/// A check's table, and what placeholders have put into its free text.
pub(in crate::config) struct GivenCheck {
    pub table: Box<CheckTable>,
    secrets: Vec<String>,
}

impl Value for GivenCheck {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let (table, secrets) = reader.noting_secrets(|reader| Value::read(node, reader));
        Some(Self {
            table: table?,
            secrets,
        })
    }

    fn schema() -> serde_json::Value {
        CheckTable::schema()
    }
}

impl GivenCheck {
    /// Resolves the check. Without a VIP, it is a top-level one.
    pub fn resolve(
        self,
        vip: Option<&CheckedVip>,
        verify: Verify,
        reader: &mut Reader,
    ) -> Option<Check> {
        let table = self.table;
        let (interval, timeout) = table.timing(reader);
        let kind = table.r#type.value?;
        table.check_that_keys_fit(kind, reader);

        let mut scope = Scope::new(vip, timeout, self.secrets);
        let confined_to = vip.and_then(|vip| vip.confined_to);
        let (spec, each_address) = if let Some(cluster_ips) = confined_to {
            (
                table.confined_spec(kind, cluster_ips, &mut scope, reader)?,
                Vec::new(),
            )
        } else {
            let targets = table.targets(kind, &mut scope, reader)?;
            match targets.first() {
                Some(first) => (first.spec.clone(), targets),
                None => table.spec_for_each_family(kind, &mut scope, reader)?,
            }
        };

        let name = table.name.value.unwrap_or_else(|| kind.as_str().into());
        let mut check = Check::new(name, spec);
        check.detailed_metrics = table.detailed_metrics.is_on();
        if kind != CheckType::Quorum {
            check.interval = interval;
            check.timeout = timeout;
            check.rise = table.rise.or(Number(check.rise)).0;
            check.fall = table.fall.or(Number(check.fall)).0;
            check.is_shared = vip.is_none();
            check.follows_endpoints = confined_to.is_some() && scope.targets_vip;
            check.guard = vip.and_then(|vip| vip.guard.clone());
            check.each_address = each_address.into();
            check.redactions = Redactions::new(std::mem::take(&mut scope.secrets));
        }

        if let Err(error) = verify(&check) {
            let span = scope.span_of(error.key).unwrap_or(table.span);
            reader.error(span, error.to_string());
        }
        Some(check)
    }
}

impl CheckTable {
    fn check_that_keys_fit(&self, kind: CheckType, reader: &mut Reader) {
        let type_name = kind.as_str();
        for GivenTable { name, span } in self.given_tables() {
            if name != type_name {
                let message =
                    format!("a `{name}` table does not belong in a check of type `{type_name}`");
                reader.error(span, message);
            }
        }

        if kind == CheckType::Quorum {
            let spans = [
                self.interval.given_at(),
                self.timeout.given_at(),
                self.rise.given_at(),
                self.fall.given_at(),
            ];
            for span in spans.into_iter().flatten() {
                reader.warn(
                    span,
                    "this has no effect: a `vips` check follows its VIPs at once",
                );
            }
        }
    }

    /// With `each_address`, the check for each of the VIP's addresses, in order.
    fn targets(
        &self,
        kind: CheckType,
        scope: &mut Scope,
        reader: &mut Reader,
    ) -> Option<Vec<Target>> {
        if !self.each_address.is_on() {
            return Some(Vec::new());
        }
        let span = self.each_address.span;
        let Some(vip) = scope.vip else {
            return reader.refuse(
                span,
                "a top-level check has no VIP whose addresses to probe",
            );
        };
        let addresses: BTreeSet<_> = vip.prefixes.iter().filter_map(host_address).collect();
        if addresses.is_empty() {
            return reader.refuse(span, "`each_address` needs host prefixes: /32 or /128");
        } else if addresses.len() > limits::ADDRESSES_PER_CHECK {
            return reader.refuse(span, "past the limit of 64 addresses for `each_address`");
        }

        let mut targets = Vec::new();
        for address in addresses {
            scope.address = Some(address);
            let spec = self.spec(kind, scope, reader)?;
            targets.push(Target { address, spec });
        }
        if !scope.targets_vip && !matches!(kind, CheckType::Exec | CheckType::Always) {
            let message = "`each_address` probes the VIP's own addresses, \
                           and this check has another target";
            return reader.refuse(span, message);
        }
        Some(targets)
    }

    /// Resolves the check of a Service, which may go only to that Service.
    fn confined_spec(
        &self,
        kind: CheckType,
        cluster_ips: &ClusterIps,
        scope: &mut Scope,
        reader: &mut Reader,
    ) -> Option<CheckSpec> {
        if let Some(objection) = confinement::why_forbidden(kind) {
            return reader.refuse(self.r#type.span, objection);
        }
        let is_too_short = |interval| interval < limits::MIN_SERVICE_INTERVAL;
        if self.interval.value.is_some_and(is_too_short) {
            return reader.refuse(self.interval.span, "below the limit of 100ms for a Service");
        }

        scope.address = Some(confinement::ANY_ENDPOINT);
        let spec = self.spec(kind, scope, reader)?;
        let admitted = confinement::admit(&spec, scope.targets_vip, cluster_ips);
        reader.accept(self.span, admitted)?;
        Some(spec)
    }

    /// The check and, if it goes to the VIP and that has both families, its target in each.
    fn spec_for_each_family(
        &self,
        kind: CheckType,
        scope: &mut Scope,
        reader: &mut Reader,
    ) -> Option<(CheckSpec, Vec<Target>)> {
        let spec = self.spec(kind, scope, reader)?;
        let has_fixed_family = matches!(&spec, CheckSpec::Ping(ping) if ping.source.is_some());
        let prefixes = match scope.vip {
            Some(vip) if scope.targets_vip && !self.each_address.given => &vip.prefixes[..],
            _ => return Some((spec, Vec::new())),
        };
        let first = prefixes.first()?;
        let mut others = prefixes
            .iter()
            .filter(|other| Family::of(other) != Family::of(first));

        if !has_fixed_family && let Some(address) = others.clone().find_map(host_address) {
            scope.address = Some(address);
            let targets = vec![
                Target {
                    address: first.addr(),
                    spec: spec.clone(),
                },
                Target {
                    address,
                    spec: self.spec(kind, scope, reader)?,
                },
            ];
            return Some((spec, targets));
        }
        if let Some(other) = others.next() {
            let message = format!(
                "this check can probe only {}, so a failure at {other} would go unnoticed; \
                 give that a check of its own, and set `each_address` to false here",
                first.addr()
            );
            reader.warn(self.span, message);
        }
        Some((spec, Vec::new()))
    }

    fn timing(&self, reader: &mut Reader) -> (Duration, Duration) {
        let interval = self.interval.value.unwrap_or(Check::INTERVAL);
        let timeout = self.timeout.value.unwrap_or(Check::TIMEOUT);
        if interval < limits::MIN_INTERVAL {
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
