# promtool test rules alerts.test.yml
# Each case has one series that must fire and one that must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'felis_vip_state{instance="a",vip="web"}', values: 0x10 }
      - { series: 'felis_vip_state{instance="b",vip="web"}', values: 2x10 }
      - { series: 'felis_vip_state{instance="c",vip="web"}', values: 1x10 }
      - { series: 'felis_vip_neighbors{instance="c",vip="web"}', values: 0x10 }
      - { series: 'felis_vip_state{instance="a",vip="dns"}', values: 0x10 }
      - { series: 'felis_vip_state{instance="b",vip="dns"}', values: 1x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisVipAnnouncedNowhere
        exp_alerts:
          - exp_labels: { severity: critical, vip: web }
            exp_annotations: { summary: "No node announces web at full priority." }
  - interval: 1m
    input_series:
      - { series: 'felis_vip_state{instance="a",vip="web"}', values: 0x10 }
      - { series: 'felis_vip_packets_total{instance="a",vip="web",action="drop"}', values: 0+600x10 }
      - { series: 'felis_vip_state{instance="a",vip="dns"}', values: 1x10 }
      - { series: 'felis_vip_packets_total{instance="a",vip="dns",action="pass"}', values: 0+600x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisWithdrawnVipGetsTraffic
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, vip: web }
            exp_annotations: { summary: "web is withdrawn on a, and a router still sends it traffic." }
  - interval: 1m
    input_series:
      - { series: 'felis_vip_transitions_total{instance="a",vip="web",to="withdrawn"}', values: 0+1x10 }
      - { series: 'felis_vip_transitions_total{instance="a",vip="dns",to="withdrawn"}', values: 0 1x9 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisVipFlapping
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, vip: web }
            exp_annotations: { summary: "web keeps changing state on a." }
  - interval: 1m
    input_series:
      - { series: 'felis_bgp_session_up{instance="a",neighbor="tor"}', values: 0x10 }
      - { series: 'felis_bgp_session_up{instance="b",neighbor="tor"}', values: 1x8 0 0 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisBgpSessionDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, neighbor: tor }
            exp_annotations: { summary: "a has no BGP session with tor." }
  - interval: 1m
    input_series:
      - { series: 'felis_config_last_reload_success{instance="a"}', values: 0x10 }
      - { series: 'felis_config_last_reload_success{instance="b"}', values: 1x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisReloadRejected
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The last reload on a was rejected, or failed." }
  - interval: 1m
    input_series:
      - { series: 'felis_config_file_changed{instance="a"}', values: 1x10 }
      - { series: 'felis_config_file_changed{instance="b"}', values: 0x5 1x4 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisFileNotReloaded
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The file on a was edited and not reloaded." }
  - interval: 1m
    input_series:
      - { series: 'felis_check_certificate_expiry_timestamp_seconds{instance="a",vip="web"}', values: 86400x10 }
      - { series: 'felis_check_certificate_expiry_timestamp_seconds{instance="b",vip="web"}', values: 9000000x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisCertificateExpiresSoon
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, vip: web }
            exp_annotations: { summary: "The certificate of web on a expires within two weeks." }
  - interval: 1m
    input_series:
      - { series: 'felis_bgp_session_up{instance="a",neighbor="tor"}', values: 1x10 }
      - { series: 'felis_bfd_session_up{instance="a",neighbor="tor"}', values: 0x10 }
      - { series: 'felis_bgp_session_up{instance="b",neighbor="tor"}', values: 0x10 }
      - { series: 'felis_bfd_session_up{instance="b",neighbor="tor"}', values: 0x10 }
    alert_rule_test:
      - eval_time: 10m
        alertname: FelisBfdNotUp
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, neighbor: tor }
            exp_annotations: { summary: "a has BGP with tor, and its BFD is not up." }
  - interval: 1m
    input_series:
      - { series: 'felis_vips{instance="a"}', values: 1x5 stale }
      - { series: 'felis_build_info{instance="operator"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisAbsent
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No felis node answers Prometheus." }
      - { eval_time: 5m, alertname: FelisAbsent, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'felis_vips{instance="a"}', values: 1x5 stale }
      - { series: 'felis_vips{instance="b"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisNodeGone
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "felis on a no longer answers Prometheus." }
  - interval: 1m
    input_series:
      - { series: 'felis_vip_neighbors{site="ams",instance="a",vip="web"}', values: 2x5 0x14 }
      - { series: 'felis_vip_neighbors{site="ams",instance="b",vip="web"}', values: 2x5 stale }
      - { series: 'felis_vip_neighbors{site="fra",instance="c",vip="web"}', values: 1x20 }
      - { series: 'felis_vip_neighbors{site="fra",instance="d",vip="web"}', values: 0x20 }
      - { series: 'felis_vip_neighbors{site="ams",instance="a",vip="dns"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisVipLostAtSite
        exp_alerts:
          - exp_labels: { severity: critical, site: ams, vip: web }
            exp_annotations: { summary: "No router at ams has a route to web, although another site has." }
  - interval: 1m
    input_series:
      - { series: 'felis_vip_state{instance="a",vip="web"}', values: 1x20 }
      - { series: 'felis_vip_state{instance="b",vip="web"}', values: 0x20 }
      - { series: 'felis_vip_neighbors{instance="a",vip="web"}', values: 0x20 }
      - { series: 'felis_vip_neighbors{instance="b",vip="web"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisVipHeldByNoRouter
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a announces VIPs whose routes no router holds." }
  - interval: 1m
    input_series:
      - { series: 'felis_xdp_attached{instance="a",interface="eth0"}', values: 0x20 }
      - { series: 'felis_xdp_attached{instance="b",interface="eth0"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisFilterDetached
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, interface: eth0 }
            exp_annotations: { summary: "The filter is not attached to eth0 on a." }
  - interval: 1m
    input_series:
      - { series: 'felis_default_route_next_hops{instance="a",family="ipv4"}', values: 0x20 }
      - { series: 'felis_default_route_next_hops{instance="b",family="ipv4"}', values: 2x20 }
      - { series: 'felis_default_route_next_hops{instance="a",family="ipv6"}', values: 0x20 }
      - { series: 'felis_default_route_next_hops{instance="b",family="ipv6"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisNoDefaultRoute
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a installs default routes, and has none." }
  - interval: 1m
    input_series:
      - { series: 'felis_vip_held_down{instance="a",vip="web"}', values: 1x20 }
      - { series: 'felis_vip_held_down{instance="b",vip="web"}', values: 0x17 1 1 1 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisVipHeldDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, vip: web }
            exp_annotations: { summary: "web is held down on a, because it flaps." }
  - interval: 1m
    input_series:
      - { series: 'felis_vip_on_change_total{instance="a",vip="web",result="failed"}', values: 0+1x20 }
      - { series: 'felis_vip_on_change_total{instance="b",vip="web",result="succeeded"}', values: 0+1x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisOnChangeFails
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, vip: web }
            exp_annotations: { summary: "The on_change command of web on a has failed, or been skipped." }
  - interval: 1m
    input_series:
      - { series: 'felis_check_pace_ratio{instance="a"}', values: 0.5x20 }
      - { series: 'felis_check_pace_ratio{instance="b"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisChecksFallBehind
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a is short of CPU, and probes less often than asked." }
  - interval: 1m
    input_series:
      - { series: 'felis_site_node_up{instance="a",node="192.0.2.3"}', values: 0x20 }
      - { series: 'felis_site_node_up{instance="b",node="192.0.2.3"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisSiteNodeDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, node: 192.0.2.3 }
            exp_annotations: { summary: "a does not hear from the node 192.0.2.3." }
  - interval: 1m
    input_series:
      - { series: 'felis_vip_unrelayed_packets_total{instance="a",reason="too_big"}', values: 0+60x20 }
      - { series: 'felis_vip_unrelayed_packets_total{instance="b",reason="unclaimed"}', values: 0+60x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisRelayLosesPackets
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, reason: too_big }
            exp_annotations: { summary: "a cannot relay some packets of moved connections: too_big." }
  - interval: 1m
    input_series:
      - { series: 'felis_kubernetes_synced{instance="a"}', values: 0x20 }
      - { series: 'felis_kubernetes_synced{instance="b"}', values: 1x17 0 0 0 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisKubernetesNotSynced
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a cannot follow Kubernetes." }
  - interval: 1m
    input_series:
      - { series: 'felis_kubernetes_refused_services{instance="a"}', values: 1x20 }
      - { series: 'felis_kubernetes_refused_services{instance="b"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisServiceRefused
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a refuses a Service; its Events say why." }
  - interval: 1m
    input_series:
      - { series: 'felis_services{instance="a",state="pending"}', values: 1x20 }
      - { series: 'felis_services{instance="b",state="pending"}', values: 1x20 }
      - { series: 'felis_operator_leader{instance="a"}', values: 1x20 }
      - { series: 'felis_operator_leader{instance="b"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisServicePending
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "A Service lacks an address from a; its Events say why." }
  - interval: 1m
    input_series:
      - { series: 'felis_operator_leader{instance="a"}', values: 1x10 stale }
      - { series: 'felis_operator_leader{instance="b"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisNoOperatorLeads
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "No operator gives Services their addresses." }
      - { eval_time: 10m, alertname: FelisNoOperatorLeads, exp_alerts: [] }
  - interval: 1m
    input_series:
      - { series: 'felis_pool_addresses{instance="a",pool="198.51.100.0/28",state="free"}', values: 1x20 }
      - { series: 'felis_pool_addresses{instance="b",pool="198.51.100.0/28",state="free"}', values: 8x20 }
      - { series: 'felis_pool_addresses{instance="a",pool="198.51.100.0/28",state="used"}', values: 15x20 }
      - { series: 'felis_pool_addresses{instance="b",pool="198.51.100.0/28",state="used"}', values: 8x20 }
      - { series: 'felis_pool_addresses{instance="a",pool="2001:db8::/112",state="free"}', values: 65536x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisPoolsNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The IPv4 pools of a are nine tenths full." }
  - interval: 1m
    input_series:
      - { series: 'felis_otel_up{instance="a",signal="logs"}', values: 0x20 }
      - { series: 'felis_otel_up{instance="b",signal="logs"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: FelisExportFails
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a cannot export to its OpenTelemetry collector." }

  - interval: 1m
    input_series:
      - { series: 'felis_config_last_good{instance="a"}', values: 0 1 }
      - { series: 'felis_config_last_good{instance="b"}', values: 1 0 }
    alert_rule_test:
      - eval_time: 1m
        alertname: FelisRunsLastGoodFile
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "The file on a is unusable, and felis runs the last good one." }
  - interval: 1m
    input_series:
      - { series: 'felis_site_min_serving{site="x",instance="a"}', values: 2x70 }
      - { series: 'felis_vip_state{site="x",instance="a",vip="web"}', values: 1x70 }
      - { series: 'felis_vip_state{site="x",instance="b",vip="web"}', values: 2x70 }
      - { series: 'felis_vip_state{site="x",instance="a",vip="dns"}', values: 1x70 }
      - { series: 'felis_vip_state{site="x",instance="b",vip="dns"}', values: 1x70 }
      - { series: 'felis_vip_state{site="x",instance="b",vip="own"}', values: 1x70 }
      - { series: 'felis_vip_weight{site="x",instance="a",vip="dns"}', values: 100x70 }
      - { series: 'felis_site_config_info{site="x",instance="a",digest="1"}', values: 1x70 }
      - { series: 'felis_site_config_info{site="x",instance="b",digest="2"}', values: 1x70 }
      - { series: 'felis_site_config_info{site="y",instance="c",digest="3"}', values: 1x70 }
      - { series: 'felis_site_config_info{site="y",instance="d",digest="3"}', values: 1x70 }
    alert_rule_test:
      - eval_time: 70m
        alertname: FelisVipBelowMinServing
        exp_alerts:
          - exp_labels: { severity: warning, site: x, vip: web }
            exp_annotations: { summary: "Fewer than site.min_serving nodes at x announce web." }
      - eval_time: 70m
        alertname: FelisSiteFilesDiffer
        exp_alerts:
          - exp_labels: { severity: warning, site: x }
            exp_annotations: { summary: "The files at x differ by more than each node's own values." }
      - eval_time: 70m
        alertname: FelisWeightMissing
        exp_alerts:
          - exp_labels: { severity: warning, site: x, instance: b, vip: dns }
            exp_annotations: { summary: "b sends no weight for dns, so routers ignore those of the others." }
  - interval: 2m
    input_series:
      - { series: 'felis_vip_weight_ratio{instance="a",vip="web"}', values: 0.5x800 }
      - { series: 'felis_vip_weight_ratio{instance="b",vip="web"}', values: 1x800 }
    alert_rule_test:
      - eval_time: 25h
        alertname: FelisWeightStaysScaled
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a has shed load for a day; `felis weight 100%` ends that." }
