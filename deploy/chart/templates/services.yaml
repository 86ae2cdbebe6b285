# Lists every ready server, for Preheat clients and for peers.
apiVersion: v1
kind: Service
metadata: {{- include "preheat.metadata" (list . "-headless" (dict "app.kubernetes.io/component" "server")) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "preheat.serverSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.server.port }}, targetPort: http}
---
# One address for stock clients. Whichever server answers gets the file from the peer that has it.
apiVersion: v1
kind: Service
metadata: {{- include "preheat.metadata" (list . "") | nindent 2 }}
spec:
  type: {{ .Values.server.serviceType }}
  selector: {{- include "preheat.serverSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.server.port }}, targetPort: http}
{{- if and .Values.nodeCache.enabled .Values.nodeCache.swarm }}
---
# Lists every node's member, for the swarm.
apiVersion: v1
kind: Service
metadata: {{- include "preheat.metadata" (list . "-nodes" (dict "app.kubernetes.io/component" "node-cache")) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "preheat.nodeSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.server.port }}, targetPort: http}
{{- end }}
