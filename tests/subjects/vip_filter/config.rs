//! Mistakes in a `filter`.

use felis_lab::Site;

use crate::{HEAD, assert_has, refusal};

#[test]
fn bad_filters_are_refused() {
    let site = Site::new();
    let vip = Site::constant_vip("v", "198.51.100.1");
    let crowd: Vec<_> = (0..65).map(|port| format!("tcp/{port}")).collect();
    for (keys, words) in [
        ("allow = [53]", "such as `udp/53`"),
        ("allow = []", "leave it out to allow everything"),
        ("allow = 'tcp/90-80'", "a rising range"),
        ("allow = 'udp/65536'", "up to 65535"),
        ("allow = 'icmp/8'", "only tcp, udp and sctp have ports"),
        (&format!("allow = {crowd:?}"), "limit of 64 entries"),
        ("per_source_pps = 0", "from 1 to"),
        ("deny = '203.0.113.7/24'", "write 203.0.113.0/24"),
        (
            "deny = '10.0.0.1', trust = '::ffff:10.0.0.1'",
            "in `deny` too",
        ),
        ("deny_source_ports = 'udp'", "as in `udp/123`"),
        ("deny_source_ports = [123]", "such as `udp/53`"),
        (
            &format!("deny_source_ports = {crowd:?}"),
            "limit of 64 entries",
        ),
        ("fragments = 'deny'", "one of pass, drop"),
        ("burst = 5", "needs `per_source_pps`"),
        ("per_source_pps = 2, burst = 121", "a minute's worth"),
    ] {
        refusal(&site.edge, &format!("{HEAD}{vip}filter = {{ {keys} }}")).expect(2, words);
    }
    let each = (0..4001).map(|number| {
        Site::constant_vip(&format!("v{number}"), &Site::address(number).to_string())
            + &format!("filter.allow = 'tcp/{number}'\n")
    });
    refusal(&site.edge, &format!("{HEAD}{}", each.collect::<String>()))
        .expect(2, "4,000 different");

    let long = ["a", "b"].map(|name| {
        let deny: Vec<_> = (0..50_001).map(|n| format!("{name}::{n:x}")).collect();
        Site::constant_vip(name, &format!("2001:db8::{name}"))
            + &format!("filter.deny = {deny:?}\n")
    });
    refusal(&site.edge, &format!("{HEAD}{}", long.concat())).expect(2, "100,000 prefixes");

    let warnings = |keys: &str| {
        site.edge.write(
            "felis.toml",
            format!("schema = 'v1'\n{HEAD}{vip}filter = {{ {keys} }}"),
        );
        let mut validate = site.edge.command(crate::binary());
        felis_lab::Finished::of(validate.args(["validate", "--config", "felis.toml"])).text
    };
    assert_has(
        warnings("per_source_pps = 100"),
        "holds a TCP upload to 1.2Mbit/s",
    );
    assert_has(
        warnings("per_source_pps = 5000, burst = 2"),
        "10 packets at once",
    );
    assert_has(
        warnings("allow = 'udp/123', deny_source_ports = 'udp/123'"),
        "serves NTP",
    );
    assert!(!warnings("per_source_pps = 100, allow = 'udp/53'").contains("warning"));
}
