{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "preheat.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "preheat.selector" . | nindent 6 }}
  # Egress stays open: hubs and buckets have no fixed addresses.
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: {{ .Values.server.port }}, protocol: TCP}
      from:
        - podSelector:
            matchLabels: {{- include "preheat.selector" . | nindent 14 }}
        {{- with .Values.networkPolicy.from }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
