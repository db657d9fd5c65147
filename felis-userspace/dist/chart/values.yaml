image:
  # Where you have pushed the image that `cargo xtask package` makes.
  repository: felis
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# felis's own file. You must add router.asn, bgp.neighbors, kubernetes.namespaces and kubernetes.pools.
# With `site` or kubernetes.keep_connections, the chart fills in site.key and site.node_selector.
config:
  schema: v1
  router:
    # From an IPv6 address, felis derives an ID.
    router_id: "%{NODE_IP}"
  kubernetes:
    node_name: "%{NODE_NAME}"
  xdp:
    # The host's /sys/fs/bpf. AppArmor's usual profile forbids writing under /sys.
    pin_path: /run/bpf/felis

# The Secrets that a Service's felis/vip may name, in the watched namespaces. ["*"] is any, and [] is none.
secretNames: ["*"]

node:
  # More variables for placeholders, such as a BGP password from a Secret.
  env: []
  # Serves /metrics on the host's network, such as ":9179".
  metricsAddress: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - { key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule }
    - { key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule }
  dnsPolicy: ClusterFirstWithHostNet
  priorityClassName: system-node-critical
  resources:
    requests: { cpu: 50m, memory: 80Mi }
  # How many nodes are upgraded at once.
  maxSurge: 1
  # Lets an upgrade go on although it loses routes, or some of the sessions.
  force: false
  securityContext:
    # Kubernetes gives capabilities to no other user.
    runAsUser: 0
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    seccompProfile: { type: RuntimeDefault }
    capabilities:
      drop: [ALL]
      # felis gives up DAC_OVERRIDE unless its folders on the host belong to another user.
      add: [BPF, PERFMON, NET_ADMIN, NET_RAW, NET_BIND_SERVICE, DAC_OVERRIDE]

operator:
  replicas: 2
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  resources:
    requests: { cpu: 10m, memory: 40Mi }
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    seccompProfile: { type: RuntimeDefault }
    capabilities:
      drop: [ALL]
