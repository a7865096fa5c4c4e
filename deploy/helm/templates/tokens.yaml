{{- if not .Values.tokens.existingSecret }}
{{- $name := include "hotrows.tokenSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "hotrows.labels" . | nindent 4 }}
  annotations:
    # The Secret survives an uninstall, as the volumes do, so that clients' tokens remain valid
    # after a reinstall.
    helm.sh/resource-policy: keep
type: Opaque
data:
  {{- range compact (list .Values.tokens.key .Values.tokens.readKey) }}
  {{ quote . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
