{{- if .Values.networkPolicy.enabled }}
{{- /*
The shards' own pods are always allowed, because commands that run in one pod contact the other
shards. This also keeps `from` from being empty, which would allow all traffic.
*/}}
{{- $shards := dict "podSelector" (dict "matchLabels" (include "hotrows.selector" . | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "hotrows.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "hotrows.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "hotrows.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 50051
        - port: 50052
      from:
        {{- prepend .Values.networkPolicy.clients $shards | toYaml | nindent 8 }}
    - ports:
        - port: 9464
      from:
        {{- prepend .Values.networkPolicy.scrapers $shards | toYaml | nindent 8 }}
{{- end }}
