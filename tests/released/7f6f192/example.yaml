# The same keys as in felis.toml, with more of them in use.
schema: v1

router:
  asn: 65001
  router_id: 192.0.2.2

bgp:
  hold_time: 9s
  neighbors:
    - &tor
      name: tor-a
      address: 192.0.2.1
      peer_asn: 65000
      bfd: { enabled: true, desired_minimum_tx_interval: 100ms, required_minimum_receive: 100ms }
    - <<: *tor
      name: tor-b
      address: 203.0.113.1

vips:
  - name: web
    prefixes: [198.51.100.10/32, "2001:db8:f::10/128"]
    checks_policy: site && !maintenance
    checks:
      - name: site
        type: http
        interval: 2s
        timeout: 1s
        http:
          url: http://www.example.com/healthz
          response_codes: [200, 204]
      - name: maintenance
        type: listen
        each_address: false
        listen: { proto: tcp, port: 9999 }
    policy:
      fail_action: withdraw
      drop_after: 1.5s

  - name: dns
    prefix: 198.51.100.53
    check:
      type: dns
      dns:
        names: [example.com]
        query_type: SOA
    policy:
      lower_priority:
        as_path_prepend: 3
        communities: [65001:666, no-export]
