{{- define "hotrows.name" -}}
{{ .Release.Name }}{{ if not (contains "hotrows" .Release.Name) }}-hotrows{{ end }}
{{- end }}

{{/* A namespace cannot contain a dot, so each Helm release gets a distinct cluster name. */}}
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

{{/* The component label excludes the reshard pod from the Service and the disruption budget. */}}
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
This is the name of the volume claim template, given a number of shards. The name includes the
number so that a reshard's old and new volumes can coexist. Also, a StatefulSet's claim templates
are immutable, so Kubernetes itself rejects a change of the number, even from tools that render the
chart without querying the cluster.
*/}}
{{- define "hotrows.volume" -}}
data-of-{{ int . }}
{{- end }}

{{/*
This is the name that the StatefulSet gives a claim. The argument is (list $ count ordinal).
*/}}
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

{{/* These pod settings are shared by the shards and the reshard Job. */}}
{{- define "hotrows.pod" -}}
automountServiceAccountToken: false
# Service links are environment variables named after Services. The server would mistake those that
# start with HOTROWS_ for its options.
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
# This makes `kubectl describe` show why the container failed to start.
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/*
With TLS, the probes use /healthz. The kubelet's gRPC probe cannot present a client certificate, and
does not support TLS before Kubernetes 1.37.
*/}}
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
