{{- if .Values.reshard.from }}
{{- $from := int .Values.reshard.from }}
{{- $shards := int .Values.shards }}
{{- range until $shards }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  # The StatefulSet that is created after the reshard finds the claim by this name.
  name: {{ include "hotrows.claim" (list $ $shards .) }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "hotrows.selector" $ | nindent 4 }}
    hotrows/shards: {{ quote $shards }}
  annotations:
    # Without this, Helm would delete the claim once reshard.from is unset and the chart stops
    # rendering it.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  {{- include "hotrows.claimSpec" $ | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "hotrows.name" . }}-reshard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "hotrows.labels" . | nindent 4 }}
  annotations:
    hotrows/from: {{ quote $from }}
    hotrows/shards: {{ quote $shards }}
spec:
  # A retry would fail for the same reason, and its log would hide the original cause.
  backoffLimit: 0
  template:
    metadata:
      {{- $labels := include "hotrows.releaseLabels" . | fromYaml }}
      {{- $_ := set $labels "app.kubernetes.io/component" "reshard" }}
      labels:
        {{- merge $labels .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "hotrows.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: reshard
          {{- include "hotrows.container" . | nindent 10 }}
          args:
            - reshard
            {{- range until $from }}
            - /from/{{ . }}/hotrows-data
            {{- end }}
            {{- range until $shards }}
            - --to=/to/{{ . }}/hotrows-data
            {{- end }}
            - --cluster={{ include "hotrows.cluster" . }}
          workingDir: /tmp
          resources:
            {{- toYaml .Values.reshard.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range until $from }}
            - {name: from-{{ . }}, mountPath: /from/{{ . }}, readOnly: true}
            {{- end }}
            {{- range until $shards }}
            - {name: to-{{ . }}, mountPath: /to/{{ . }}}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- range $side, $count := dict "from" $from "to" $shards }}
        {{- range until $count }}
        - name: {{ $side }}-{{ . }}
          persistentVolumeClaim:
            claimName: {{ include "hotrows.claim" (list $ $count .) }}
        {{- end }}
        {{- end }}
{{- end }}
