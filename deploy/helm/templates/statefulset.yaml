{{- if not .Values.reshard.from }}
{{- $shards := int .Values.shards }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "hotrows.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "hotrows.labels" . | nindent 4 }}
  annotations:
    hotrows/shards: {{ quote $shards }}
    hotrows/cluster: {{ include "hotrows.cluster" . | quote }}
spec:
  replicas: {{ $shards }}
  serviceName: {{ include "hotrows.name" . }}
  # Start the pods in parallel. Shards do not depend on each other, and writes need all of them.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "hotrows.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "hotrows.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "hotrows.pod" . | nindent 6 }}
      {{- if and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote .Values.gpu.runtimeClassName }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds .Values.snapshotSeconds }}
      containers:
        - name: hotrows
          {{- include "hotrows.container" . | nindent 10 }}
          args: [serve]
          # Tables are stored in the default directory, ./hotrows-data. That leaves the rest of the
          # volume free for a backup's hard links.
          workingDir: /data
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            # The kubelet does not start a pod if this key is missing, so `helm rollback` cannot
            # serve stale volumes.
            - name: VOLUME_IS_LIVE
              valueFrom:
                configMapKeyRef:
                  name: {{ include "hotrows.name" . }}-volumes
                  key: {{ include "hotrows.volume" $shards }}-is-live
            - name: HOTROWS_SHARD
              value: $(POD_INDEX)/{{ $shards }}
            - name: HOTROWS_CLUSTER
              value: {{ include "hotrows.cluster" . | quote }}
            - name: HOTROWS_DEVICE
              value: {{ ternary "cuda" "cpu" .Values.gpu.enabled }}
            - name: HOTROWS_LISTEN
              value: 0.0.0.0:50051
            - name: HOTROWS_LANE_PORT
              value: "50052"
            - name: HOTROWS_METRICS
              value: 0.0.0.0:9464
            - name: HOTROWS_DRAIN_SECONDS
              value: {{ int .Values.drainSeconds | quote }}
            # This lets commands that run inside the pod reach all the shards.
            - name: HOTROWS_SERVER
              value: {{ include "hotrows.address" . }}
            - name: HOTROWS_TOKEN_FILE
              value: /etc/hotrows/tokens/{{ .Values.tokens.key }}
            {{- with .Values.tokens.readKey }}
            - name: HOTROWS_READ_TOKEN_FILE
              value: /etc/hotrows/tokens/{{ . }}
            {{- end }}
            {{- if .Values.tls.enabled }}
            - name: HOTROWS_TLS_CERT
              value: /etc/hotrows/tls/tls.crt
            - name: HOTROWS_TLS_KEY
              value: /etc/hotrows/tls/tls.key
            {{- if not (or .Values.tls.secret (hasKey .Values.env "HOTROWS_TLS_CA")) }}
            - name: HOTROWS_TLS_CA
              value: /etc/hotrows/tls/ca.crt
            {{- end }}
            {{- end }}
            {{- if .Values.tls.clientCASecret }}
            - name: HOTROWS_TLS_CLIENT_CA
              value: /etc/hotrows/client-ca/ca.crt
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - name: {{ quote $name }}
              {{- /*
              toJson keeps a large number, such as a million, from being printed as 1e+06.
              */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: lanes, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The health check fails during recovery. The other two probes start only after this probe
          # has succeeded.
          startupProbe:
            {{- include "hotrows.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div (add1 .Values.recoverySeconds) 2 }}
          readinessProbe:
            {{- include "hotrows.probe" . | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 3
          # The threshold is high, because restarting a shard blocks all writes, and a server whose
          # GPU fails exits by itself.
          livenessProbe:
            {{- include "hotrows.probe" . | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 12
          {{- $resources := deepCopy .Values.resources }}
          {{- if .Values.gpu.enabled }}
          {{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
          {{- end }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: {{ include "hotrows.volume" $shards }}, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: tokens, mountPath: /etc/hotrows/tokens, readOnly: true}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/hotrows/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tls.clientCASecret }}
            - {name: client-ca, mountPath: /etc/hotrows/client-ca, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: tokens
          secret:
            secretName: {{ include "hotrows.tokenSecret" . | quote }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "hotrows.tlsSecret" . | quote }}
        {{- end }}
        {{- with .Values.tls.clientCASecret }}
        - name: client-ca
          secret:
            secretName: {{ quote . }}
            # Mount only the certificate, because the Secret may also hold the authority's key.
            items:
              - {key: ca.crt, path: ca.crt}
        {{- end }}
  # Claim templates are immutable, so nothing here may depend on the chart's version. Otherwise
  # Kubernetes would reject every upgrade.
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: {{ include "hotrows.volume" $shards }}
        labels:
          hotrows/shards: {{ quote $shards }}
      spec:
        {{- include "hotrows.claimSpec" . | nindent 8 }}
{{- end }}
