{{- $monitoring := .Values.monitoring }}
{{- $watched := dict "" "preheat.serverSelector" }}
{{- if and .Values.nodeCache.enabled .Values.nodeCache.swarm }}{{ $_ := set $watched "-nodes" "preheat.nodeSelector" }}{{ end }}
{{- range $suffix, $selector := ternary $watched dict $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "preheat.metadata" (list $ $suffix $monitoring.labels) | nindent 2 }}
spec:
  selector:
    # Only a headless Service has these, so no member is counted twice.
    matchLabels: {{- include $selector $ | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      {{- if $.Values.server.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson $monitoring.tlsConfig }}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
{{- $own := printf "job=\"%s-headless\", namespace=%q" (include "preheat.name" .) .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "preheat.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "job=\"preheat\"" $own | replace "by (job)" "by (job, namespace)" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "preheat.metadata" (list . "-dashboard" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  preheat.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
