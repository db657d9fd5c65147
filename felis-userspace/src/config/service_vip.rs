//! From a Kubernetes Service to its VIP.

use std::path::Path;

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
    pool::Pool,
    priority::Priority,
    reader::{Reader, Value},
    service_spec::{Annotation, ServiceSpec},
    value::Port,
    vip::{self, Vip, VipContext},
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
    /// Default: `kubernetes.keep_connections`.
    keep_connections: bool,
    /// With `keep_connections`: the UDP ports that carry QUIC. Default: [443].
    quic_ports: Vec<Port>,
    /// Keys that override those of its pool's policy.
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
            context: VipContext::new(section.neighbors.clone(), section.relay_lacks, verify),
        }
    }

    /// Makes a Service's VIP. The error says what is wrong with its addresses or its annotation.
    pub fn resolve(&mut self, spec: &ServiceSpec) -> Result<Vip, String> {
        let pool = self.pool_of(spec)?;
        let keeps_connections = self.section.keeps_connections;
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
            keeps_connections,
            quic_ports: vip::default_quic_ports(keeps_connections),
            is_service: true,
            shared_with: Vec::new(),
            filter: None,
            policy: pool.policy.clone(),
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

    /// The pool whose policy applies.
    fn pool_of(&self, spec: &ServiceSpec) -> Result<&'a Pool, String> {
        let mut first: Option<&Pool> = None;
        for &address in &spec.addresses {
            let pool = Pool::holding(&self.section.pools, address)
                .ok_or_else(|| format!("{address} is in none of the pools"))?;
            if !pool.namespaces.has(&spec.name) {
                return Err(format!("the pool of {address} is not for its namespace"));
            } else if !first.get_or_insert(pool).pairs_with(pool) {
                return Err("its addresses are of two pools, and one has its own policy".into());
            }
        }
        first.ok_or_else(|| "it has no address".into())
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

        let keeps_connections = context.keeps_connections(&table.keep_connections, reader);
        vip.keeps_connections = keeps_connections.unwrap_or(vip.keeps_connections);
        vip.quic_ports = vip::quic_ports(table.quic_ports, vip.keeps_connections, reader);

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
        let audience = vip.policy.routes[Priority::Normal].neighbors.as_ref();
        vip.policy = context.policy(policy, &vip.policy, audience, checks.as_ref(), reader)?;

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
