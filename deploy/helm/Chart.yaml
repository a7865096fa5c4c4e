apiVersion: v2
name: hotrows
description: Embedding tables on GPUs, in shards, served and trained over gRPC
type: application
version: 0.2.0
appVersion: "0.1.0"
# From 1.28 a StatefulSet labels each pod with its ordinal. The suffix admits vendors' builds.
kubeVersion: ">=1.28.0-0"
