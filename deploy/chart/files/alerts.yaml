# Prometheus rules for servers that are scraped as the job `preheat`.
groups:
  - name: preheat
    rules:
      # The floors keep a nearly idle cache, where one miss is most of the traffic, from alerting.
      # What a server passes on from a peer is counted as a hit or a miss by that peer.
      - alert: PreheatHitRateLow
        expr: |
          1 - sum by (job) (increase(preheat_served_bytes_total{job="preheat", result="miss"}[1h]))
            / (sum by (job) (increase(preheat_served_bytes_total{job="preheat", result!="peer"}[1h])) > 1e9)
          < 0.85
        for: 90m # a single cold model has left the window by then
        labels: {severity: warning, measure: bytes}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the bytes served came from the cache.
          description: Add storage or servers, or preload. `preheat simulate` names the size needed.

      - alert: PreheatHitRateLow
        expr: |
          1 - sum by (job) (increase(preheat_requests_total{job="preheat", result="miss"}[1h]))
            / (sum by (job) (increase(preheat_requests_total{job="preheat", result!="peer"}[1h])) > 100)
          < 0.85
        for: 90m
        labels: {severity: warning, measure: requests}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the requests were hits.
          description: Add storage or servers, or preload. `preheat simulate` names the size needed.

      - alert: PreheatCacheThrashing
        expr: |
          increase(preheat_evicted_bytes_total{job="preheat"}[1h])
            > (preheat_cache_max_bytes{job="preheat"} > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} evicted more than its whole budget within an hour."
          description: The models in use do not fit. Add storage or servers.

      # A misspelt name or a bad request is the client's own affair.
      - alert: PreheatErrors
        expr: increase(preheat_errors_total{job="preheat", kind!~"request|not_found"}[10m]) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps having errors of the kind {{ $labels.kind }}."
          description: For denied, check the clients' token; for origin_access, the server's login. Else read its log.

      - alert: PreheatDiskBehind
        expr: preheat_unwritten_bytes{job="preheat"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.instance }} has been behind its downloads for half an hour.
          description: Once memory is full, clients wait for that disk. Give the server a faster volume.

      # A member is tried only when it is needed, so an idle server's word on it may be old.
      - alert: PreheatMemberDown
        expr: |
          preheat_members{job="preheat", state="down"} > 0
            and ignoring (state) increase(preheat_origin_bytes_total{job="preheat"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps reading origins while it cannot use {{ $value }} of its peers."
          description: The `member` lines of its log say which, and why.

      - alert: PreheatServerDown
        expr: up{job="preheat"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: Its share of the files comes from the other servers or the origin.

      - alert: PreheatNoServer
        expr: absent(up{job="preheat"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Preheat server answers.
          description: Preheat clients go to the origin. Clients that use HF_ENDPOINT fail.
