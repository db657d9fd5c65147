apiVersion: v2
name: felis
description: LoadBalancer Services on bare metal, over BGP, with health checks and an XDP filter
type: application
version: 0.3.0
appVersion: 0.3.0
# A DaemonSet surges from this version on.
kubeVersion: ">=1.25.0-0"
