//! A DNS server's reply, as checks of several kinds judge it.
#![no_main]

use std::sync::{Arc, LazyLock};

use felis::{
    config::{self, CheckSpec, Dns},
    probe::{dns_answer, dns_client},
};
use hickory_proto::op::Message;

const FILE: &str = r#"
schema = "v1"
router = { asn = 65001, router_id = "192.0.2.2" }
bgp.neighbors = [{ name = "tor", address = "192.0.2.1", peer_asn = 65000 }]

[[vips]]
name = "dns"
prefix = "198.51.100.53"
checks = [
  { name = "a", type = "dns", dns = { names = "a", expect = "192.0.2.7" } },
  { name = "b", type = "dns", dns = { names = "a", query_type = "ANY", expect_regex = "x$" } },
  { name = "c", type = "dns", dns = { names = "a", query_type = "TXT", expect = '"a" "b"' } },
  { name = "d", type = "dns", dns = { names = "a", rcode = "NXDOMAIN", authoritative = true } },
]
"#;

static CHECKS: LazyLock<Vec<Arc<Dns>>> = LazyLock::new(|| {
    let config = config::parse("felis.toml", FILE)
        .expect("the file is valid")
        .config;
    let checks = config.vips.values().flat_map(|vip| vip.checks.iter());
    let specs = checks.map(|check| match &check.spec {
        CheckSpec::Dns(dns) => dns.clone(),
        _ => unreachable!("the file has no other type"),
    });
    specs.collect()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The request that this would be the reply to.
    let Ok(request) = Message::from_vec(bytes) else {
        return;
    };
    if let Some(reply) = dns_client::answer_to(&request, bytes) {
        for check in &*CHECKS {
            dns_answer::judge(&reply, &check.queries[0], check).ok();
        }
    }
});
