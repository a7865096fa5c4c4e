apiVersion: v1
kind: Service
metadata:
  name: {{ include "hotrows.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "hotrows.labels" . | nindent 4 }}
spec:
  # The name resolves to every pod, and clients send each key to its own shard.
  clusterIP: None
  # Clients must be able to find a recovering shard, because no other shard has its keys.
  publishNotReadyAddresses: true
  # The servers listen on 0.0.0.0.
  ipFamilies: [IPv4]
  selector:
    {{- include "hotrows.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: lanes, port: 50052, targetPort: lanes}
    - {name: metrics, port: 9464, targetPort: metrics}
