{{/*
Kubernetes lets no one change a StatefulSet's claim template, and a new template changes no claim
that exists. So stop before anything is applied, and give the steps. `helm template` finds nothing.
*/}}
{{- define "preheat.checkStorage" -}}
{{- $name := include "preheat.name" . -}}
{{- $storage := .Values.server.storage -}}
{{- $wanted := include "preheat.bytes" $storage.size | int64 -}}
{{- $kubectl := printf "kubectl -n %s" .Release.Namespace -}}
{{- $steps := list -}}
{{- $notes := list -}}

{{- $set := lookup "apps/v1" "StatefulSet" .Release.Namespace $name -}}
{{- $template := $set | dig "spec" "volumeClaimTemplates" (list dict) | first -}}
{{- $before := $template | dig "spec" "resources" "requests" "storage" $storage.size -}}
{{- $was := include "preheat.bytes" $before | int64 -}}

{{- /* The budget follows the size, and would overfill a smaller claim. */ -}}
{{- $small := list -}}
{{- range until (int .Values.server.replicas) -}}
  {{- $claim := printf "cache-%s-%d" $name . -}}
  {{- $size := lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $claim | dig "spec" "resources" "requests" "storage" $storage.size -}}
  {{- if lt (include "preheat.bytes" $size | int64) $wanted }}{{ $small = append $small $claim }}{{ end -}}
{{- end -}}
{{- with $small -}}
  {{- $patch := dict "spec" (dict "resources" (dict "requests" (dict "storage" $storage.size))) | toJson -}}
  {{- $steps = append $steps (printf "%s patch pvc %s -p '%s'" $kubectl (join " " .) $patch) -}}
  {{- $notes = append $notes "Growing a claim needs a storage class with allowVolumeExpansion. Without one, delete each claim and its pod instead, which loses what was cached or pushed there." -}}
{{- end -}}

{{- $class := $template | dig "spec" "storageClassName" "" -}}
{{- if and $set (or (ne $wanted $was) (ne $class $storage.className)) -}}
  {{- $steps = append $steps (printf "%s delete statefulset %s --cascade=orphan" $kubectl $name) -}}
  {{- $notes = append $notes "The servers keep running, and keep their claims. Delete the StatefulSet in the same way before a rollback past this change." -}}
  {{- if or (lt $wanted $was) (ne $class $storage.className) -}}
    {{- $notes = append $notes "A claim that exists neither shrinks nor changes its class." -}}
  {{- end -}}
{{- end -}}

{{- with $steps -}}
{{- fail (printf "server.storage differs from what the cluster has, and Helm cannot change that. Nothing was changed. Run this, and then the same helm command again:\n\n  %s\n\n%s" (join "\n  " .) (join "\n" $notes)) -}}
{{- end -}}
{{- end }}
