# docs/kubernetes.md explains these.

# Pods, each with its share of every table. Changing it takes a reshard.
shards: 2
# Recorded in each volume, so that no shard joins the wrong set. Empty is NAMESPACE.RELEASE.
cluster: ""

# Built from deploy/Dockerfile, and pushed to a registry of your own.
image:
  repository: hotrows
  tag: ""  # Empty is the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

gpu:
  enabled: true  # False is the CPU backend.
  resource: nvidia.com/gpu
  runtimeClassName: ""  # For nodes whose default runtime is not NVIDIA's.

# Each pod's volume.
storage:
  size: 100Gi
  className: ""  # Empty is the cluster's default.

tokens:
  existingSecret: ""  # Empty makes one, with random tokens.
  key: token
  readKey: read_token  # Empty for no read token.

tls:
  enabled: true
  secret: ""  # Holds tls.crt and tls.key. Empty makes one, with an authority of its own.
  clientCASecret: ""  # Holds ca.crt, and turns mutual TLS on.

# Each list is the `from` of a NetworkPolicy's rule.
networkPolicy:
  enabled: true
  clients:
    - podSelector: {}
  scrapers:
    - podSelector: {}
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

# The server's other options, such as HOTROWS_DURABILITY: async.
env: {}

# How long a start may take before Kubernetes starts it over.
recoverySeconds: 3600
# A pod that is stopping is killed after the sum of these two.
drainSeconds: 10
snapshotSeconds: 600

disruptionBudget:
  enabled: true
  maxUnavailable: 1

serviceMonitor:
  enabled: auto  # Or true or false. With auto, wherever the cluster has its CRD.
  interval: 5s
  labels: {}  # Those that your Prometheus selects monitors by.

# Of the server's container. The GPU is added to its limits.
resources: {}
# These hold for the reshard's pod too, so that new volumes are made where the shards can run.
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""
podLabels: {}
podAnnotations: {}

reshard:
  from: 0  # The old count. While it is set, a Job takes the place of the shards.
  resources: {}
