# docs/kubernetes.md explains these values.

# The number of pods. Each holds a part of every table. Changing the number requires a reshard.
shards: 2
# The cluster's name. Each volume records it, so that a shard cannot join the wrong cluster. If it
# is empty, the name is NAMESPACE.RELEASE.
cluster: ""

# Build the image from deploy/Dockerfile, and push it to your own registry.
image:
  repository: hotrows
  tag: ""  # If empty, the tag is the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

gpu:
  enabled: true  # If false, the servers use the CPU backend.
  resource: nvidia.com/gpu
  runtimeClassName: ""  # Set this for nodes whose default runtime is not NVIDIA's.

# Each pod's volume.
storage:
  size: 100Gi
  className: ""  # If empty, the Kubernetes cluster's default storage class is used.

tokens:
  existingSecret: ""  # If empty, the chart creates a Secret with random tokens.
  key: token
  readKey: read_token  # If empty, there is no read token.

tls:
  enabled: true
  # A Secret with tls.crt and tls.key. If empty, the chart creates one, signed by a new certificate
  # authority.
  secret: ""
  clientCASecret: ""  # A Secret with ca.crt. Setting it turns on mutual TLS.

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

# How long a pod may take to start before Kubernetes restarts it.
recoverySeconds: 3600
# Kubernetes kills a stopping pod after the sum of these two periods.
drainSeconds: 10
snapshotSeconds: 600

disruptionBudget:
  enabled: true
  maxUnavailable: 1

serviceMonitor:
  enabled: auto  # true, false or auto. With auto, it is enabled if the ServiceMonitor CRD exists.
  interval: 5s
  labels: {}  # The labels by which your Prometheus selects ServiceMonitors.

# The resources of the server's container. The chart adds the GPU to its limits.
resources: {}
# These also apply to the reshard Job's pod, so that new volumes are created where the shards can
# run.
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""
podLabels: {}
podAnnotations: {}

reshard:
  from: 0  # The old number of shards. While this is set, a reshard Job runs instead of the shards.
  resources: {}
