{{/* A StatefulSet's name has at most 52 characters, and a Service's starts with a letter. */}}
{{- define "preheat.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains "preheat" $name) (regexMatch "^[a-z]" $name)) -}}
{{- $name = printf "preheat-%s" $name -}}
{{- end -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "preheat.selector" -}}
app.kubernetes.io/name: preheat
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "preheat.serverSelector" -}}
{{ include "preheat.selector" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* Takes the root, a suffix for the name, and more labels. */}}
{{- define "preheat.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "preheat.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "preheat.selector" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- range slice . 2 }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{- define "preheat.secret" -}}
{{ .Values.auth.existingSecret | default (include "preheat.name" .) | quote }}
{{- end }}

{{- define "preheat.serviceAccount" -}}
{{- $own := ternary (include "preheat.name" .) "default" .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default $own | quote }}
{{- end }}

{{/* Takes the root and the part of a host name before the namespace. */}}
{{- define "preheat.url" -}}
{{- $root := index . 0 -}}
{{- $server := $root.Values.server -}}
http{{ if $server.tlsSecret }}s{{ end }}://{{ index . 1 }}.{{ $root.Release.Namespace }}.svc:{{ $server.port }}
{{- end }}

{{/* This name has an address for each ready server, and so counts as a list of them. */}}
{{- define "preheat.servers" -}}
{{ include "preheat.url" (list . (printf "%s-headless" (include "preheat.name" .))) }}
{{- end }}

{{- define "preheat.nodeSelector" -}}
{{ include "preheat.selector" . }}
app.kubernetes.io/component: node-cache
{{- end }}

{{/* What each member of the swarm is started with, a server or a node's. */}}
{{- define "preheat.serve" -}}
{{- $server := .Values.server -}}
{{- $peers := include "preheat.servers" . -}}
{{- if and .Values.nodeCache.enabled .Values.nodeCache.swarm -}}
{{- $nodes := include "preheat.url" (list . (printf "%s-nodes" (include "preheat.name" .))) -}}
{{- $peers = printf "%s,%s" $peers $nodes -}}
{{- end -}}
- serve
{{ include "preheat.argument" (list "host" $server.host) }}
- --port={{ $server.port }}
- --peers={{ $peers }}
{{- range $alias, $prefix := $server.aliases }}
{{ include "preheat.argument" (list "alias" (printf "%s=%s" $alias $prefix)) }}
{{- end }}
{{- range $server.allow }}
{{ include "preheat.argument" (list "allow" .) }}
{{- end }}
{{- with $server.limitRate }}
{{ include "preheat.argument" (list "limit-rate" (include "preheat.size" .)) }}
{{- end }}
{{- if eq (toString $server.logFormat) "json" }}
- --log-format=json
{{- end }}
{{- if $server.tlsSecret }}
- --cert=/etc/preheat/tls/tls.crt
- --key=/etc/preheat/tls/tls.key
{{- end }}
{{- end }}

{{- define "preheat.health" -}}
{{ dict "path" "/healthz" "port" "http" "scheme" (empty .Values.server.tlsSecret | ternary "HTTP" "HTTPS") | toJson }}
{{- end }}

{{/* Helm reads numbers as floats, and would print 2e+11. */}}
{{- define "preheat.size" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ int64 . }}{{ end }}
{{- end }}

{{/* Of a quantity, as typed or as the API has respelt it: it keeps 0.5Ti as 512Gi. */}}
{{- define "preheat.bytes" -}}
{{- $units := dict "m" 1e-3 "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 -}}
{{ mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]*$" .)) | int64 }}
{{- end }}

{{/* The other tenth of the volume is for the file system itself, and for shrinking by copy. */}}
{{- define "preheat.budget" -}}
{{- $bytes := mulf (include "preheat.bytes" .Values.server.storage.size) 0.9 -}}
{{ include "preheat.size" (.Values.server.maxSize | default $bytes) }}
{{- end }}

{{/* One argument, kept as typed: Kubernetes would expand $(NAME) in it. */}}
{{- define "preheat.argument" -}}
- {{ printf "--%s=%s" (index . 0) (index . 1) | replace "$" "$$" | toJson }}
{{- end }}
