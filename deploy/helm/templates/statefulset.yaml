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
  # No shard waits for another, and writes wait for the last.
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
          # Tables go to the default ./hotrows-data, which leaves room beside it for a backup's links.
          workingDir: /data
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            # The kubelet starts no pod without this key, so a rollback cannot serve stale volumes.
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
            # For the commands that are run in the pod, which then see all shards.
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
              {{- /* Printed as it is, a million would be 1e+06. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: lanes, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # Health fails throughout a recovery, and the other two probes wait for this one.
          startupProbe:
            {{- include "hotrows.probe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div (add1 .Values.recoverySeconds) 2 }}
          readinessProbe:
            {{- include "hotrows.probe" . | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 3
          # Patient, since a restart stops all writes, and a server whose GPU fails exits by itself.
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
            # The same Secret may hold the authority's key.
            items:
              - {key: ca.crt, path: ca.crt}
        {{- end }}
  # Nothing here may follow the chart's version, or no upgrade would be accepted.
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
