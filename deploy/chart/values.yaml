image:
  repository: ""          # required: where you pushed the image built from deploy/Containerfile
  tag: ""                 # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []         # [{name: ...}]

auth:                     # llama.cpp sends only a token of the form hf_ and 40 letters or digits
  token: ""               # by default, one is made at install and kept on upgrades
  writeToken: ""          # without one, the servers take no uploads, preloads or removals
  existingSecret: ""      # in place of both: a Secret with PREHEAT_TOKEN, and maybe PREHEAT_WRITE_TOKEN

# For the servers and the node cache alike: the origins' settings and credentials (HF_TOKEN, AWS_*).
env: []
envFrom: []
volumes: []               # for a CA bundle or a key file, say
volumeMounts: []
podLabels: {}
podAnnotations: {}

serviceAccount:
  create: true
  name: ""
  annotations: {}         # the cloud role that may read your buckets

server:
  replicas: 1
  host: 0.0.0.0           # "::" on an IPv6 cluster
  port: 7070
  storage:
    size: 200Gi           # for each server. To change it, follow the steps that `helm upgrade` gives
    className: ""
  maxSize: ""             # by default, 90% of storage.size
  policy: ""              # demand, lru or lfu
  aliases: {}             # {acme: s3://models/}
  allow: []               # prefixes that it may fetch from, beside the hub
  public: []              # patterns of sources that need no token
  limitRate: ""
  logFormat: plain        # or json; for the nodes' members too
  plan: ""                # a plan's text. Each server fetches all of it from the origin at start
  tlsSecret: ""           # a kubernetes.io/tls Secret
  serviceType: ClusterIP
  resources:
    # No memory limit: the page cache counts against it, and is what makes hits fast.
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}            # by default, the servers prefer different nodes

nodeCache:
  enabled: false
  hostPath: /var/cache/preheat
  maxSize: ""             # required: the most that it may take of each node's disk
  plan: ""                # a plan's text
  swarm: true             # the nodes share pieces, and read origins. If false, they ask the servers
  fromServer: false       # rank by the servers' demand
  ram: false              # also bring the weights into the page cache
  chown: true             # hand the folder to user 10001; the chart's only step as root
  resources:              # for each of its two containers
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

networkPolicy:
  enabled: true
  from:                   # who may reach the servers, beside this release's own pods
    - podSelector: {}     # every pod in this namespace

monitoring:
  labels: {}              # what your Prometheus selects monitors and rules by
  serviceMonitor: false
  tlsConfig: {}           # the monitor's, with server.tlsSecret
  alerts: false
  dashboard: false        # a ConfigMap for Grafana's sidecar
