{{- define "hotrows.name" -}}
{{ .Release.Name }}{{ if not (contains "hotrows" .Release.Name) }}-hotrows{{ end }}
{{- end }}

{{/* A namespace has no dot, so no two releases get the same. */}}
{{- define "hotrows.cluster" -}}
{{ .Values.cluster | default (printf "%s.%s" .Release.Namespace .Release.Name) }}
{{- end }}

{{- define "hotrows.address" -}}
{{ include "hotrows.name" . }}.{{ .Release.Namespace }}.svc:50051
{{- end }}

{{- define "hotrows.tokenSecret" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "hotrows.name" .)) }}
{{- end }}

{{- define "hotrows.tlsSecret" -}}
{{ .Values.tls.secret | default (printf "%s-tls" (include "hotrows.name" .)) }}
{{- end }}

{{- define "hotrows.releaseLabels" -}}
app.kubernetes.io/name: hotrows
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The component keeps the reshard's pod out of the Service and the budget. */}}
{{- define "hotrows.selector" -}}
{{ include "hotrows.releaseLabels" . }}
app.kubernetes.io/component: shard
{{- end }}

{{- define "hotrows.labels" -}}
{{ include "hotrows.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version | replace "+" "_" }}
{{- end }}

{{/*
The claim template's name, given a count of shards. With the count in it, a reshard's old and new
volumes can exist together. And as a StatefulSet's claim templates cannot change, Kubernetes itself
refuses a new count, also from tools that render the chart without looking at the cluster.
*/}}
{{- define "hotrows.volume" -}}
data-of-{{ int . }}
{{- end }}

{{/* The name that the StatefulSet gives a claim, given (list $ count ordinal). */}}
{{- define "hotrows.claim" -}}
{{ include "hotrows.volume" (index . 1) }}-{{ include "hotrows.name" (first .) }}-{{ last . }}
{{- end }}

{{- define "hotrows.claimSpec" -}}
accessModes: [ReadWriteOnce]
{{- with .Values.storage.className }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests:
    storage: {{ .Values.storage.size }}
{{- end }}

{{/* What the shards' pods and the reshard's have in common. */}}
{{- define "hotrows.pod" -}}
automountServiceAccountToken: false
# Links are variables named after Services, and the server takes HOTROWS_* for its options.
enableServiceLinks: false
# As process 1, hotrows would ignore a SIGTERM that came while it was starting.
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- $tolerations := .Values.tolerations }}
{{- if .Values.gpu.enabled }}
{{- $taint := dict "key" .Values.gpu.resource "operator" "Exists" "effect" "NoSchedule" }}
{{- $tolerations = append $tolerations $taint }}
{{- end }}
{{- $given := pick .Values "imagePullSecrets" "nodeSelector" "affinity" "priorityClassName" }}
{{- range $field, $value := set $given "tolerations" $tolerations }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "hotrows.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [hotrows]
# So that `kubectl describe` shows why it refused to start.
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* The kubelet's gRPC probe has no client certificate, and before 1.37 no TLS. /healthz needs neither. */}}
{{- define "hotrows.probe" -}}
{{- if .Values.tls.enabled -}}
httpGet:
  path: /healthz
  port: metrics
{{- else -}}
grpc:
  port: 50051
{{- end }}
timeoutSeconds: 5
{{- end }}
