apiVersion: v2
name: hotrows
description: Embedding tables on GPUs, in shards, served and trained over gRPC
type: application
version: 0.2.0
appVersion: "0.1.0"
# The chart needs the pod index label, which StatefulSets set from Kubernetes 1.28. The "-0" suffix
# allows vendors' builds.
kubeVersion: ">=1.28.0-0"
