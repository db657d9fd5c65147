# Prometheus alert rules for a fleet of felis nodes. The certificate rule needs `detailed_metrics` on the check.
groups:
  - name: felis
    rules:
      - alert: FelisVipAnnouncedNowhere
        expr: count by (vip) (felis_vip_state) unless count by (vip) (felis_vip_state == 1 unless felis_vip_neighbors == 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No node announces {{ $labels.vip }} at full priority."
      - alert: FelisWithdrawnVipGetsTraffic
        expr: sum by (instance, vip) (rate(felis_vip_packets_total[2m])) > 1 and on (instance, vip) felis_vip_state == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vip }} is withdrawn on {{ $labels.instance }}, and a router still sends it traffic."
      - alert: FelisVipFlapping
        expr: sum by (instance, vip) (increase(felis_vip_transitions_total[10m])) > 6
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vip }} keeps changing state on {{ $labels.instance }}."
      - alert: FelisBgpSessionDown
        expr: felis_bgp_session_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no BGP session with {{ $labels.neighbor }}."
      - alert: FelisBfdNotUp
        expr: felis_bfd_session_up == 0 and felis_bgp_session_up == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has BGP with {{ $labels.neighbor }}, and its BFD is not up."
      - alert: FelisReloadRejected
        expr: felis_config_last_reload_success == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The last reload on {{ $labels.instance }} was rejected, or failed."
      - alert: FelisRunsLastGoodFile
        expr: felis_config_last_good == 1
        labels: { severity: critical }
        annotations:
          summary: "The file on {{ $labels.instance }} is unusable, and felis runs the last good one."
      - alert: FelisFileNotReloaded
        expr: felis_config_file_changed == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The file on {{ $labels.instance }} was edited and not reloaded."
      - alert: FelisCertificateExpiresSoon
        expr: felis_check_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.vip }} on {{ $labels.instance }} expires within two weeks."
      - alert: FelisAbsent
        expr: absent(felis_vips)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No felis node answers Prometheus."
      # It ends by itself an hour after a node is retired.
      - alert: FelisNodeGone
        expr: count by (instance) (last_over_time(felis_vips[1h])) unless count by (instance) (felis_vips)
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "felis on {{ $labels.instance }} no longer answers Prometheus."
      # This needs a label `site` on the scrape targets.
      - alert: FelisVipLostAtSite
        expr: >-
          count by (site, vip) (last_over_time(felis_vip_neighbors{site!=""}[30m]))
          unless count by (site, vip) (felis_vip_neighbors > 0)
          and on (vip) count by (vip) (felis_vip_neighbors > 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No router at {{ $labels.site }} has a route to {{ $labels.vip }}, although another site has."
      - alert: FelisVipHeldByNoRouter
        expr: count by (instance) (felis_vip_state != 0 and felis_vip_neighbors == 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} announces VIPs whose routes no router holds."
      - alert: FelisFilterDetached
        expr: max by (instance, interface) (felis_xdp_attached) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The filter is not attached to {{ $labels.interface }} on {{ $labels.instance }}."
      - alert: FelisNoDefaultRoute
        expr: sum by (instance) (felis_default_route_next_hops) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} installs default routes, and has none."
      - alert: FelisVipHeldDown
        expr: felis_vip_held_down == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.vip }} is held down on {{ $labels.instance }}, because it flaps."
      - alert: FelisOnChangeFails
        expr: sum by (instance, vip) (increase(felis_vip_on_change_total{result!="succeeded"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The on_change command of {{ $labels.vip }} on {{ $labels.instance }} has failed, or been skipped."
      - alert: FelisChecksFallBehind
        expr: felis_check_pace_ratio < 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, and probes less often than asked."
      - alert: FelisSiteNodeDown
        expr: felis_site_node_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not hear from the node {{ $labels.node }}."
      # These three need a label `site` on the scrape targets.
      - alert: FelisVipBelowMinServing
        expr: >-
          sum by (site, vip) (felis_vip_state{site!=""} == bool 1)
          < on (site) group_left max by (site) (felis_site_min_serving > 1)
          and count by (site, vip) (felis_vip_state) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Fewer than site.min_serving nodes at {{ $labels.site }} announce {{ $labels.vip }}."
      - alert: FelisSiteFilesDiffer
        expr: count by (site) (count by (site, digest) (felis_site_config_info{site!=""})) > 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The files at {{ $labels.site }} differ by more than each node's own values."
      - alert: FelisWeightMissing
        expr: (felis_vip_state{site!=""} != 0 unless felis_vip_weight) and on (site, vip) felis_vip_weight > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} sends no weight for {{ $labels.vip }}, so routers ignore those of the others."
      - alert: FelisWeightStaysScaled
        expr: min by (instance) (felis_vip_weight_ratio) < 1
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has shed load for a day; `felis weight 100%` ends that."
      - alert: FelisRelayLosesPackets
        expr: sum by (instance, reason) (rate(felis_vip_unrelayed_packets_total{reason!="unclaimed"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot relay some packets of moved connections: {{ $labels.reason }}."
      - alert: FelisKubernetesNotSynced
        expr: felis_kubernetes_synced == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot follow Kubernetes."
      - alert: FelisServiceRefused
        expr: felis_kubernetes_refused_services > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses a Service; its Events say why."
      - alert: FelisServicePending
        expr: sum by (instance) (felis_services{state="pending"} and on (instance) felis_operator_leader == 1) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A Service lacks an address from {{ $labels.instance }}; its Events say why."
      - alert: FelisNoOperatorLeads
        expr: max(felis_operator_leader) == 0 or (max(last_over_time(felis_operator_leader[1h])) unless max(felis_operator_leader))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No operator gives Services their addresses."
      - alert: FelisPoolsNearlyFull
        expr: >-
          sum by (instance) (felis_pool_addresses{state="free", pool!~".*:.*"})
          < 0.1 * sum by (instance) (felis_pool_addresses{pool!~".*:.*"})
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The IPv4 pools of {{ $labels.instance }} are nine tenths full."
      - alert: FelisExportFails
        expr: min by (instance) (felis_otel_up) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot export to its OpenTelemetry collector."
