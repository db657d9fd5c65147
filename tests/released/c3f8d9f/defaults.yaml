# As little as can be said, with the sections of pathosd's that have no effect.
schema: v1
router: { asn: %{ASN}, router_id: 192.0.2.2 }
logging: { otel_level: "" }
otel: { enabled: false, endpoint: "grpc://collector.example:4317" }
.neighbor: &neighbor { peer_asn: 65000, port: 0, bfd: { enabled: yes } }
bgp:
  gobgp_api: { enabled: false }
  neighbors:
    - { <<: *neighbor, name: near, address: 192.0.2.1 }
    - { <<: *neighbor, name: far, address: "2001:db8:1::1", enable_multihop: true }
vips:
  - name: all
    prefix: 198.51.100.10
    checks:
      - { type: http }
      - { type: http, name: https, http: { proto: https } }
      - { type: tcp, tcp: { port: 80 } }
      - { type: udp, udp: { port: 514 } }
      - { type: dns, dns: { names: example.com } }
      - { type: ping }
      - { type: grpc, grpc: { port: 50051 } }
      - { type: listen, listen: { proto: tcp, port: 80 } }
      - { type: exec, exec: { command: "true" } }
      - { type: rcon, rcon: { password: %{SECRET} } }
  - { name: managed, prefix: "2001:db8:f::10", manage_address: true, check: { type: always } }
