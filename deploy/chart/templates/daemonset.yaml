{{- $node := .Values.nodeCache }}
{{- if $node.enabled }}
{{- if not $node.maxSize }}{{ fail "Set nodeCache.maxSize to the most that weights may take of each node's disk, such as 100GB." }}{{ end }}
{{- if not (or $node.plan $node.fromServer) }}{{ fail "Say what the nodes should keep: set nodeCache.plan (--set-file), nodeCache.fromServer, or both." }}{{ end }}
{{- $folder := dict "name" "cache" "hostPath" (dict "path" $node.hostPath "type" "DirectoryOrCreate") }}
{{- $pod := dict "root" . "own" $node "component" "node-cache" "volumes" (list $folder) "serves" $node.swarm "maxSize" (include "preheat.size" $node.maxSize) }}
{{- $server := .Values.server }}
{{- $loopback := ternary "::1" "127.0.0.1" (contains ":" $server.host) }}
{{- $own := printf "http://%s:%v" (ternary "[::1]" $loopback (eq $loopback "::1")) $server.port }}
{{- if $server.tlsSecret }}{{ $own = include "preheat.url" (list . (include "preheat.name" .)) }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "preheat.metadata" (list . "-node") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "preheat.nodeSelector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%} # pods read the folder, not the daemon
  template:
    metadata: {{- include "preheat.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "preheat.pod" $pod | nindent 6 }}
      affinity: {{ toJson $node.affinity }}
      {{- if and $node.swarm $server.tlsSecret }}
      # The preload reaches its own member by a name that the certificate covers.
      hostAliases:
        - {ip: {{ quote $loopback }}, hostnames: [{{ include "preheat.name" . }}.{{ .Release.Namespace }}.svc]}
      {{- end }}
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
        {{- if $node.swarm }}
        - name: member
          args: {{- include "preheat.serve" . | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ $server.port }}}
          lifecycle:
            # The next container starts when this has ended.
            postStart:
              exec:
                command:
                  - python
                  - -c
                  - |
                    import socket, time
                    while socket.socket({{ if eq $loopback "::1" }}socket.AF_INET6{{ end }}).connect_ex(({{ quote $loopback }}, {{ $server.port }})):
                        time.sleep(0.1)
          livenessProbe: {httpGet: {{ include "preheat.health" . }}, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}
          {{- include "preheat.container" $pod | nindent 10 }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- end }}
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
          {{- include "preheat.container" (omit $pod "serves") | nindent 10 }}
            - name: PREHEAT_SERVERS
              value: "{{ if $node.swarm }}{{ $own }},{{ end }}{{ include "preheat.servers" . }}"
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
{{- end }}
