{{- if gt (int .Values.server.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "preheat.metadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "preheat.serverSelector" . | nindent 6 }}
{{- end }}
