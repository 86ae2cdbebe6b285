{{- $node := .Values.nodeCache }}
{{- if $node.enabled }}
{{- if not $node.maxSize }}{{ fail "Set nodeCache.maxSize to the most that weights may take of each node's disk, such as 100GB." }}{{ end }}
{{- if not (or $node.plan $node.fromServer) }}{{ fail "Say what the nodes should keep: set nodeCache.plan (--set-file), nodeCache.fromServer, or both." }}{{ end }}
{{- $folder := dict "name" "cache" "hostPath" (dict "path" $node.hostPath "type" "DirectoryOrCreate") }}
{{- $pod := dict "root" . "own" $node "component" "node-cache" "volumes" (list $folder) "mounts" list "maxSize" (include "preheat.size" $node.maxSize) }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "preheat.metadata" (list . "-node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "preheat.selector" . | nindent 6 }}
      app.kubernetes.io/component: node-cache
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%} # pods read the folder, not the daemon
  template:
    metadata: {{- include "preheat.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "preheat.pod" $pod | nindent 6 }}
      affinity: {{ toJson $node.affinity }}
      {{- if $node.chown }}
      initContainers:
        # The kubelet makes a host folder as root, and fsGroup does not apply to it.
        - name: chown
          {{- include "preheat.image" . | nindent 10 }}
          command: [chown, "10001:10001", /var/cache/preheat]
          resources: {{ toJson $node.resources }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/preheat}
      {{- end }}
      containers:
        - name: preload
          args:
            - preload
            {{- if $node.plan }}
            - /etc/preheat/plans/node.yaml
            {{- end }}
            - --watch
            {{- if $node.fromServer }}
            - --from-server
            {{- end }}
            {{- if $node.ram }}
            - --ram
            {{- end }}
          {{- include "preheat.container" $pod | nindent 10 }}
            - {name: PREHEAT_SERVERS, value: {{ include "preheat.servers" . | quote }}}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
{{- end }}
