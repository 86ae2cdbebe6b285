apiVersion: v1
kind: ConfigMap
metadata: {{- include "preheat.metadata" (list . "-client") | nindent 2 }}
data:
  PREHEAT_SERVERS: {{ include "preheat.servers" . | quote }}
  HF_ENDPOINT: {{ include "preheat.url" (list . (include "preheat.name" .)) | quote }}
{{- if or .Values.server.plan .Values.nodeCache.plan }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "preheat.metadata" (list . "-plans") | nindent 2 }}
# Byte for byte, so that Preheat reads a plan as it was saved, in whatever encoding.
binaryData:
  server.yaml: {{ b64enc .Values.server.plan | quote }}
  node.yaml: {{ b64enc .Values.nodeCache.plan | quote }}
{{- end }}
