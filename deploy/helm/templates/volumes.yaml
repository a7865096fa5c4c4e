{{- /*
A reshard leaves two sets of volumes, one for each number of shards. This file records which set is
live, and rejects an upgrade that would start the shards on any other set. Under `helm template`,
every lookup is empty, so nothing is rejected.
*/}}
{{- $name := include "hotrows.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $shards := int .Values.shards }}
{{- $from := int .Values.reshard.from }}
{{- $kubectl := printf "kubectl -n %s" $namespace }}
{{- $stop := printf "%s delete statefulset %s --cascade=foreground" $kubectl $name }}
{{- $manual := "See Resharding in docs/kubernetes.md." }}

{{- /* Ignore claims that are being deleted. They exist only until their last pod is gone. */}}
{{- $claims := dict }}
{{- $counts := list }}
{{- range (lookup "v1" "PersistentVolumeClaim" $namespace "").items }}
  {{- if and (regexMatch (printf "^data-of-[0-9]+-%s-[0-9]+$" $name) .metadata.name) (not .metadata.deletionTimestamp) }}
    {{- $_ := set $claims .metadata.name .metadata }}
    {{- $counts = append $counts (regexFind "[0-9]+" .metadata.name | int) | uniq }}
  {{- end }}
{{- end }}
{{- $statefulSet := lookup "apps/v1" "StatefulSet" $namespace $name }}
{{- $running := dig "metadata" "annotations" "hotrows/shards" 0 $statefulSet | int }}
{{- $recorded := lookup "v1" "ConfigMap" $namespace (printf "%s-volumes" $name) | dig "data" "shards" 0 | int }}

{{- $live := $running | default $from | default $shards }}
{{- if and $counts $recorded }}
  {{- $live = $recorded }}
{{- else if and (eq (len $counts) 1) (not $running) }}
  {{- $live = first $counts }}
{{- else if and $counts (not $running) }}
  {{- fail (printf "There are volumes of %s shards, and no record of which are live. Say which count served last: %s create configmap %s-volumes --from-literal=shards=COUNT" (join " and " $counts) $kubectl $name) }}
{{- end }}

{{- if $from }}
  {{- if or $statefulSet (lookup "v1" "Pod" $namespace (printf "%s-0" $name)) }}
    {{- fail (printf "Stop the shards first: %s" $stop) }}
  {{- end }}
  {{- /*
  If `shards` is the live count, a finished reshard is being run again, which is harmless.
  */}}
  {{- if and $counts (not (and (has $from $counts) (has $live (list $from $shards)))) }}
    {{- fail (printf "reshard.from is %d, but the live volumes are those of %d shards. %s" $from $live $manual) }}
  {{- end }}
  {{- /*
  Claims without this annotation were created by a StatefulSet, and Helm will not adopt them.
  */}}
  {{- with get $claims (include "hotrows.claim" (list $ $shards 0)) }}
    {{- if and (ne $shards $live) (not (dig "annotations" "helm.sh/resource-policy" "" .)) }}
      {{- fail (printf "The volumes of %d shards are left from an earlier reshard, and those of %d are live. Delete the former first: %s delete pvc -l app.kubernetes.io/instance=%s,hotrows/shards=%d" $shards $live $kubectl $.Release.Name $shards) }}
    {{- end }}
  {{- end }}
{{- else }}
  {{- $job := lookup "batch/v1" "Job" $namespace (printf "%s-reshard" $name) }}
  {{- $jobFrom := dig "metadata" "annotations" "hotrows/from" 0 $job | int }}
  {{- $jobTo := dig "metadata" "annotations" "hotrows/shards" 0 $job | int }}
  {{- $deleteJob := printf "%s delete job %s-reshard" $kubectl $name }}
  {{- /*
  Helm leaves the Job behind if an upgrade fails. Require its deletion before serving the old
  volumes again, because further writes would make the Job's copy stale.
  */}}
  {{- if and $job (eq $shards $live) (ne $jobTo $live) }}
    {{- fail (printf "To go on with the volumes of %d shards, give up the reshard to %d first: %s" $live $jobTo $deleteJob) }}
  {{- end }}
  {{- $finished := dig "status" "completionTime" "" $job }}
  {{- if and $finished (not $running) (eq $jobFrom $live) (eq $jobTo $shards) }}
    {{- range until $shards }}
      {{- $claim := include "hotrows.claim" (list $ $shards .) }}
      {{- $made := dig $claim "creationTimestamp" "" $claims }}
      {{- if or (not $made) (gt $made $finished) }}
        {{- fail (printf "The claim %s has been deleted since the Job filled it. Run `%s`, and reshard again." $claim $deleteJob) }}
      {{- end }}
    {{- end }}
    {{- $live = $shards }}
  {{- end }}
  {{- if ne $live $shards }}
    {{- fail (printf "The live volumes are those of %d shards, and no Job has succeeded in resharding them to %d, so %d shards would start on empty or stale volumes. %s" $live $shards $shards $manual) }}
  {{- end }}
  {{- if and $counts (not (has $shards $counts)) }}
    {{- fail (printf "The live volumes, those of %d shards, are gone, so the shards would start empty. %s" $shards $manual) }}
  {{- end }}
  {{- if and $running (ne $running $shards) }}
    {{- fail (printf "The StatefulSet has %d shards, as after a rollback, but the live volumes are those of %d. Remove it first: %s" $running $live $stop) }}
  {{- end }}
  {{- $cluster := dig "metadata" "annotations" "hotrows/cluster" "" $statefulSet }}
  {{- if and $cluster (gt $shards 1) (ne $cluster (include "hotrows.cluster" .)) }}
    {{- fail (printf "The volumes of %s belong to the cluster %s, and would be refused under another name." $name $cluster) }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-volumes
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "hotrows.labels" . | nindent 4 }}
  annotations:
    # This ConfigMap is a hook so that, like the volumes, it is not touched by `helm rollback` or
    # `helm uninstall`.
    helm.sh/hook: pre-install,pre-upgrade
data:
  shards: {{ quote $live }}
  {{ include "hotrows.volume" $live }}-is-live: "true"
