{{- /* This template renders nothing. It rejects invalid combinations of values. */}}
{{- $name := include "hotrows.name" . }}
{{- $shards := int .Values.shards }}
{{- $from := int .Values.reshard.from }}

{{- /*
A Service's name must be a DNS label, and a pod's revision label is 11 characters longer than its
StatefulSet's name. Both are limited to 63 characters.
*/}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,51}$" $name) }}
  {{- fail (printf "%s must start with a letter, and have no dot and at most 52 characters: choose another name for the release." $name) }}
{{- end }}
{{- if and (or .Values.tls.secret .Values.tls.clientCASecret) (not .Values.tls.enabled) }}
  {{- fail "tls.secret and tls.clientCASecret need tls.enabled." }}
{{- end }}
{{- if eq .Values.tokens.key .Values.tokens.readKey }}
  {{- fail "tokens.key and tokens.readKey must differ." }}
{{- end }}
{{- range keys .Values.env }}
  {{- if regexMatch "^(POD_INDEX|VOLUME_IS_LIVE|HOTROWS_(SHARD|CLUSTER|DEVICE|LISTEN|LANE_PORT|METRICS|DATA|IN_MEMORY|DRAIN_SECONDS|SERVER|TLS_(CERT|KEY|CLIENT_CA)|(READ_)?TOKEN(_FILE)?))$" . }}
    {{- fail (printf "env.%s is the chart's to set. See Values in docs/kubernetes.md." .) }}
  {{- end }}
{{- end }}
{{- if eq $from $shards }}
  {{- fail (printf "reshard.from is the old count and shards the new one, but both are %d. See Resharding in docs/kubernetes.md." $from) }}
{{- end }}
