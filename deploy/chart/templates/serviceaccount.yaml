{{- if .Values.serviceAccount.create }}
{{- $metadata := include "preheat.metadata" (list . "") | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "preheat.serviceAccount" . }}
  {{- omit $metadata "name" | toYaml | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
