{{/* What the servers' pods and the node cache's share. Each takes `root`, and `own` for its values. */}}

{{- define "preheat.podMetadata" -}}
labels:
  {{- include "preheat.selector" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .component }}
  {{- with .root.Values.podLabels }}{{ toYaml . | nindent 2 }}{{ end }}
annotations:
  # Restarts the pods when what they read at start changes.
  checksum/settings: {{ list .own.plan .root.Values.auth | toJson | sha256sum | quote }}
  {{- with .root.Values.podAnnotations }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "preheat.pod" -}}
serviceAccountName: {{ include "preheat.serviceAccount" .root }}
automountServiceAccountToken: false
enableServiceLinks: false # they would add variables named PREHEAT_*
imagePullSecrets: {{ toJson .root.Values.image.pullSecrets }}
nodeSelector: {{ toJson .own.nodeSelector }}
tolerations: {{ toJson .own.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- if .own.plan }}
  - name: plan
    configMap: {name: {{ include "preheat.name" .root }}-plans}
  {{- end }}
  {{- if and .serves .root.Values.server.tlsSecret }}
  - name: tls
    secret: {secretName: {{ quote .root.Values.server.tlsSecret }}}
  {{- end }}
  {{- with concat .volumes .root.Values.volumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "preheat.image" -}}
{{- $advice := "Set image.repository to where you pushed the image built from deploy/Containerfile." -}}
{{- $name := required $advice .Values.image.repository -}}
{{- if regexMatch "[:@][^/]*$" $name }}{{ fail "Give the tag in image.tag, not in image.repository." }}{{ end -}}
image: {{ printf "%s:%s" $name (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "preheat.container" -}}
{{ include "preheat.image" .root }}
resources: {{ toJson .own.resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: cache, mountPath: /var/cache/preheat}
  - {name: tmp, mountPath: /tmp}
  {{- if .own.plan }}
  - {name: plan, mountPath: /etc/preheat/plans, readOnly: true}
  {{- end }}
  {{- if and .serves .root.Values.server.tlsSecret }}
  - {name: tls, mountPath: /etc/preheat/tls, readOnly: true}
  {{- end }}
  {{- with .root.Values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
envFrom: {{ toJson .root.Values.envFrom }}
env:
  - {name: PREHEAT_CACHE, value: /var/cache/preheat}
  - {name: PREHEAT_MAX_SIZE, value: {{ quote .maxSize }}}
  - name: PREHEAT_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ include "preheat.secret" .root }}, key: PREHEAT_TOKEN}
{{- end }}
