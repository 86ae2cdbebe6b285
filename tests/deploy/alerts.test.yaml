# For `promtool test rules`.
rule_files: [../../deploy/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: 80% by bytes alerts, 86% by requests does not
    interval: 1m
    input_series:
      - {series: 'preheat_served_bytes_total{job="preheat", instance="a", result="hit"}', values: 0+800000000x200}
      - {series: 'preheat_served_bytes_total{job="preheat", instance="b", result="miss"}', values: 0+200000000x200}
      - {series: 'preheat_served_bytes_total{job="preheat", instance="a", result="peer"}', values: 0+900000000x200}
      - {series: 'preheat_requests_total{job="preheat", result="hit"}', values: 0+86x200}
      - {series: 'preheat_requests_total{job="preheat", result="miss"}', values: 0+14x200}
    alert_rule_test:
      - {eval_time: 80m, alertname: PreheatHitRateLow}
      - eval_time: 120m
        alertname: PreheatHitRateLow
        exp_alerts:
          - exp_labels: {job: preheat, severity: warning, measure: bytes}
            exp_annotations:
              summary: Only 80% of the bytes served came from the cache.
              description: &grow Add storage or servers, or preload. `preheat simulate` names the size needed.

  - name: 84% by requests alerts, 86% by bytes does not
    interval: 1m
    input_series:
      - {series: 'preheat_served_bytes_total{job="preheat", result="hit"}', values: 0+860000000x200}
      - {series: 'preheat_served_bytes_total{job="preheat", result="miss"}', values: 0+140000000x200}
      - {series: 'preheat_requests_total{job="preheat", result="hit"}', values: 0+84x200}
      - {series: 'preheat_requests_total{job="preheat", result="miss"}', values: 0+16x200}
      - {series: 'preheat_requests_total{job="preheat", result="peer"}', values: 0+80x200}
    alert_rule_test:
      - eval_time: 120m
        alertname: PreheatHitRateLow
        exp_alerts:
          - exp_labels: {job: preheat, severity: warning, measure: requests}
            exp_annotations: {summary: Only 84% of the requests were hits., description: *grow}

  - name: a warm fleet that passes files on from its peers does not alert
    interval: 1m
    input_series:
      - {series: 'preheat_served_bytes_total{job="preheat", result="hit"}', values: 0+860000000x200}
      - {series: 'preheat_served_bytes_total{job="preheat", result="miss"}', values: 0+140000000x200}
      - {series: 'preheat_served_bytes_total{job="preheat", result="peer"}', values: 0+800000000x200}
      - {series: 'preheat_requests_total{job="preheat", result="hit"}', values: 0+86x200}
      - {series: 'preheat_requests_total{job="preheat", result="miss"}', values: 0+14x200}
      - {series: 'preheat_requests_total{job="preheat", result="peer"}', values: 0+80x200}
    alert_rule_test:
      - {eval_time: 120m, alertname: PreheatHitRateLow}

  - name: neither one cold model nor a trickle of misses alerts
    interval: 1m
    input_series:
      - {series: 'preheat_served_bytes_total{job="preheat", result="miss"}', values: 0+5000000000x20 100000000000+0x180}
      - {series: 'preheat_requests_total{job="preheat", result="miss"}', values: 0+1x200}
    alert_rule_test:
      - {eval_time: 75m, alertname: PreheatHitRateLow}
      - {eval_time: 95m, alertname: PreheatHitRateLow}
      - {eval_time: 180m, alertname: PreheatHitRateLow}

  - name: thrashing needs a budget, and more than it evicted in an hour
    interval: 1m
    input_series:
      - {series: 'preheat_evicted_bytes_total{job="preheat", instance="small"}', values: 0+20x100}
      - {series: 'preheat_cache_max_bytes{job="preheat", instance="small"}', values: 1000+0x100}
      - {series: 'preheat_evicted_bytes_total{job="preheat", instance="large"}', values: 0+20x100}
      - {series: 'preheat_cache_max_bytes{job="preheat", instance="large"}', values: 2000+0x100}
      - {series: 'preheat_evicted_bytes_total{job="preheat", instance="unlimited"}', values: 0+20x100}
      - {series: 'preheat_cache_max_bytes{job="preheat", instance="unlimited"}', values: 0+0x100}
    alert_rule_test:
      - eval_time: 90m
        alertname: PreheatCacheThrashing
        exp_alerts:
          - exp_labels: {job: preheat, instance: small, severity: warning}
            exp_annotations:
              summary: small evicted more than its whole budget within an hour.
              description: The models in use do not fit. Add storage or servers.

  - name: lasting errors alert, a burst or a misspelt name does not
    interval: 1m
    input_series:
      - {series: 'preheat_errors_total{job="preheat", instance="a", kind="origin"}', values: 0+2x30}
      - {series: 'preheat_errors_total{job="preheat", instance="b", kind="origin"}', values: 0+0x15 50+0x15}
      - {series: 'preheat_errors_total{job="preheat", instance="a", kind="not_found"}', values: 0+2x30}
    alert_rule_test:
      - eval_time: 24m
        alertname: PreheatErrors
        exp_alerts:
          - exp_labels: {job: preheat, instance: a, kind: origin, severity: warning}
            exp_annotations:
              summary: a keeps having errors of the kind origin.
              description: For denied, check the clients' token; for origin_access, the server's login. Else read its log.

  - name: a disk that stays behind alerts, one that catches up does not
    interval: 1m
    input_series:
      - {series: 'preheat_unwritten_bytes{job="preheat", instance="a"}', values: 1e9+0x40}
      - {series: 'preheat_unwritten_bytes{job="preheat", instance="b"}', values: 1e9+0x19 0 1e9+0x19}
    alert_rule_test:
      - eval_time: 35m
        alertname: PreheatDiskBehind
        exp_alerts:
          - exp_labels: {job: preheat, instance: a, severity: warning}
            exp_annotations:
              summary: The disk of a has been behind its downloads for half an hour.
              description: Once memory is full, clients wait for that disk. Give the server a faster volume.

  - name: a peer that is down alerts only while it is missed
    interval: 1m
    input_series:
      - {series: 'preheat_members{job="preheat", instance="busy", state="down"}', values: 2+0x30}
      - {series: 'preheat_members{job="preheat", instance="busy", state="up"}', values: 1+0x30}
      - {series: 'preheat_origin_bytes_total{job="preheat", instance="busy"}', values: 0+1e6x30}
      - {series: 'preheat_members{job="preheat", instance="idle", state="down"}', values: 2+0x30}
      - {series: 'preheat_origin_bytes_total{job="preheat", instance="idle"}', values: 1e6+0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: PreheatMemberDown
        exp_alerts:
          - exp_labels: {job: preheat, instance: busy, state: down, severity: warning}
            exp_annotations:
              summary: busy keeps reading origins while it cannot use 2 of its peers.
              description: The `member` lines of its log say which, and why.

  - name: one server down, and then both
    interval: 1m
    input_series:
      - {series: 'up{job="preheat", instance="a"}', values: 0+0x30}
      - {series: 'up{job="preheat", instance="b"}', values: 1+0x15 0+0x15}
      - {series: 'up{job="other", instance="c"}', values: 1+0x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: PreheatNoServer}
      - eval_time: 10m
        alertname: PreheatServerDown
        exp_alerts:
          - exp_labels: {job: preheat, instance: a, severity: warning}
            exp_annotations:
              summary: a does not answer.
              description: Its share of the files comes from the other servers or the origin.
      - eval_time: 25m
        alertname: PreheatNoServer
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Preheat server answers.
              description: Preheat clients go to the origin. Clients that use HF_ENDPOINT fail.
