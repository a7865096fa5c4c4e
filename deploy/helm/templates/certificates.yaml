{{- if and .Values.tls.enabled (not .Values.tls.secret) }}
{{- $name := include "hotrows.tlsSecret" . }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
  {{- $service := include "hotrows.name" . }}
  {{- /*
  Clients use the short name within the namespace, and localhost with `kubectl port-forward`.
  */}}
  {{- $hosts := list $service "localhost" }}
  {{- range list "" ".svc" ".svc.cluster.local" }}
    {{- $host := printf "%s.%s%s" $service $.Release.Namespace . }}
    {{- /* The wildcard covers each pod's own name. */}}
    {{- $hosts = concat $hosts (list $host (printf "*.%s" $host)) }}
  {{- end }}
  {{- /* The certificate authority's key is discarded, so it can sign no other certificate. */}}
  {{- $authority := genCA (printf "%s authority" $service) 3650 }}
  {{- $server := genSignedCert $service (list "127.0.0.1") $hosts 3650 $authority }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $server.Cert) "tls.key" (b64enc $server.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "hotrows.labels" . | nindent 4 }}
  annotations:
    # The Secret survives an uninstall, so that clients still trust the shards after a reinstall.
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
