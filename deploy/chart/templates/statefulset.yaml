{{- include "preheat.checkStorage" . }}
{{- $name := include "preheat.name" . }}
{{- $server := .Values.server }}
{{- $pod := dict "root" . "own" $server "component" "server" "volumes" list "serves" true "maxSize" (include "preheat.budget" .) }}
{{- $health := include "preheat.health" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "preheat.metadata" (list . "") | nindent 2 }}
spec:
  serviceName: {{ $name }}-headless
  replicas: {{ $server.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "preheat.serverSelector" . | nindent 6 }}
  template:
    metadata: {{- include "preheat.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "preheat.pod" $pod | nindent 6 }}
      terminationGracePeriodSeconds: 35 # the pause below, and then a drain of up to 25
      affinity:
        {{- if $server.affinity }}{{ toYaml $server.affinity | nindent 8 }}{{ else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "preheat.serverSelector" . | nindent 20 }}
        {{- end }}
      containers:
        - name: server
          args:
            {{- include "preheat.serve" . | nindent 12 }}
            {{- range $server.public }}
            {{ include "preheat.argument" (list "public" .) }}
            {{- end }}
            {{- if $server.plan }}
            - --plan=/etc/preheat/plans/server.yaml
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $server.port }}}
          # SIGTERM closes the port at once, and the Services send clients here for a moment more.
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          startupProbe: {httpGet: {{ $health }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          readinessProbe: {httpGet: {{ $health }}, periodSeconds: 5, timeoutSeconds: 5}
          # Patient, as a restart cuts every download under way.
          livenessProbe: {httpGet: {{ $health }}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
          {{- include "preheat.container" $pod | nindent 10 }}
            - name: PREHEAT_WRITE_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "preheat.secret" . }}, key: PREHEAT_WRITE_TOKEN, optional: true}
            {{- with $server.policy }}
            - {name: PREHEAT_POLICY, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $server.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $server.storage.size }}}
