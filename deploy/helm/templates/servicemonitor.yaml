{{- $enabled := .Values.serviceMonitor.enabled }}
{{- if kindIs "string" $enabled }}
{{- $enabled = .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor" }}
{{- end }}
{{- if $enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "hotrows.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "hotrows.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  # The dashboard and the alerts select job="hotrows", whatever the Helm release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "hotrows.releaseLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        # Identify a pod by its name. Its address changes when it is replaced, which would split
        # each series in two.
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
          targetLabel: instance
{{- end }}
