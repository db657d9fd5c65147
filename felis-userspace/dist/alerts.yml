# Prometheus alert rules for a fleet of felis nodes. The certificate rule needs `detailed_metrics` on the check.
groups:
  - name: felis
    rules:
      - alert: FelisVipAnnouncedNowhere
        expr: count by (vip) (felis_vip_state) unless count by (vip) (felis_vip_state == 1)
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
