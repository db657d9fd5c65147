# promtool test rules alerts.test.yml
# Each case has one series that must fire and one that must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'felis_vip_state{instance="a",vip="web"}', values: 0x10 }
      - { series: 'felis_vip_state{instance="b",vip="web"}', values: 2x10 }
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
