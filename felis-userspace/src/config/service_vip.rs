//! From a Kubernetes Service to its VIP.

use std::path::Path;

use felis_ebpf::maps::QuicPorts;

use super::{
    address::Prefixes,
    check::{CheckedVip, Verify},
    declare::table,
    document::{Document, Format, Span},
    expression::Expression,
    inputs::InMemory,
    kubernetes::Kubernetes,
    limits, load,
    policy::PolicyTable,
    reader::{Reader, Value},
    service_spec::{Annotation, ServiceSpec},
    vip::{Vip, VipContext},
    vip_checks::{CheckItem, VipChecks},
    vip_filter::VipFilterTable,
};

/// The annotation's name.
pub const VIP_ANNOTATION: &str = "felis/vip";

table!(AnnotationTable {
    /// The one check.
    check: CheckItem,
    /// Several checks.
    checks: Vec<CheckItem>,
    /// How the checks combine, as in a file.
    checks_policy: String,
    /// Keys that override those of `kubernetes.policy`.
    policy: PolicyTable,
    /// The VIP's filter, as in a file.
    filter: VipFilterTable,
});

/// Makes the VIPs of Services, which share the routes and filters that they have in common.
pub struct ServiceVips<'a> {
    section: &'a Kubernetes,
    context: VipContext<'a>,
}

impl<'a> ServiceVips<'a> {
    pub fn new(section: &'a Kubernetes, verify: Verify<'a>) -> Self {
        Self {
            section,
            context: VipContext::new(section.neighbors.clone(), None, verify),
        }
    }

    /// Makes a Service's VIP. The error says what is wrong with the annotation, and where.
    pub fn resolve(&mut self, spec: &ServiceSpec) -> Result<Vip, String> {
        let plain = Vip {
            name: spec.name.clone(),
            prefixes: Prefixes(
                spec.addresses
                    .iter()
                    .map(|&address| address.into())
                    .collect(),
            ),
            checks: Vec::new(),
            checks_policy: Expression::ALWAYS,
            managed_on: None,
            keeps_connections: false,
            quic_ports: QuicPorts::default(),
            is_service: true,
            filter: None,
            policy: self.section.policy.clone(),
        };
        let Some(annotation) = &spec.annotation else {
            return Ok(plain);
        };
        if annotation.text.len() > limits::ANNOTATION_BYTES {
            return Err(format!("{VIP_ANNOTATION}: past the limit of 16 KiB"));
        }
        if Annotation::secret_keys(&annotation.text).len() > limits::SECRETS_PER_SERVICE {
            return Err(format!(
                "{VIP_ANNOTATION}: past the limit of 8 keys of Secrets"
            ));
        }

        let path = Path::new(VIP_ANNOTATION);
        let mut inputs = InMemory::default();
        inputs
            .files
            .insert(path.into(), annotation.text.as_bytes().into());
        let mut reader = Reader::new(&mut inputs, path);
        reader.service_secrets = Some(&annotation.secrets);
        let vip = reader.parse_file(path, Some(Format::Yaml), |document, reader| {
            self.annotate(plain, spec, document, reader)
        });
        match load::finish(vip, reader) {
            Ok((vip, _warnings)) => Ok(vip),
            Err(invalid) => Err(invalid.to_string()),
        }
    }

    fn annotate(
        &mut self,
        mut vip: Vip,
        spec: &ServiceSpec,
        document: &Document,
        reader: &mut Reader,
    ) -> Option<Vip> {
        if document.size.values > limits::ANNOTATION_VALUES {
            return reader.refuse(Span::default(), "past the limit of 2,000 keys and values");
        }
        let table = AnnotationTable::read(&document.root, reader)?;
        let context = &mut self.context;
        vip.filter = table.filter.value.and_then(|filter| {
            filter.resolve(&vip.name, &vip.prefixes, &mut context.vip_filters, reader)
        });

        let mut items = table.checks.or(Vec::new());
        items.extend(table.check.value);
        if let Some(excess) = items.get(limits::CHECKS_PER_SERVICE) {
            return reader.refuse(excess.span(), "past the limit of 8 checks for a Service");
        }
        if let Some(named) = items
            .iter()
            .find(|item| matches!(item, CheckItem::TopLevel(_)))
        {
            return reader.refuse(named.span(), "a Service cannot use the node's own checks");
        }
        let checked = CheckedVip {
            name: &vip.name,
            prefixes: &vip.prefixes,
            guard: None,
            confined_to: Some(&spec.cluster_ips),
        };
        let checks = if items.is_empty() {
            Some(VipChecks::default())
        } else {
            VipChecks::resolve(
                items,
                &checked,
                &mut context.top_level,
                context.verify,
                reader,
            )
        };

        let policy = table.policy.or_empty(reader)?;
        if let Some(span) = policy.on_change.given_at() {
            return reader.refuse(span, "a Service cannot run a command");
        }
        if let Some(span) = policy.lower_priority_file.given_at() {
            return reader.refuse(span, "a Service cannot name a file");
        }
        vip.policy = context.policy(policy, &vip.policy, None, checks.as_ref(), reader)?;

        let checks = checks?;
        let expression = table.checks_policy.value.as_deref().unwrap_or("all");
        let checks_policy = checks.compile(expression, table.checks_policy.span, reader)?;
        if checks.checks.is_empty() {
            vip.policy.withdraw_unless = None;
        } else {
            vip.checks_policy = checks_policy;
            vip.checks = checks.checks;
        }
        Some(vip)
    }
}
