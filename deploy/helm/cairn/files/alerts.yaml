groups:
  - name: cairn
    rules:
      - alert: CairnQueueIsStuck
        expr: max(cairn_queue_age_seconds) > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A run has been queued for over 5 minutes. See `cairn runs --all-owners --state queued`, and raise `workers` or `replicas`."
      - alert: CairnSandboxesFail
        expr: sum by (reason) (rate(cairn_run_failures_total{reason=~"sandbox_.*|provider_.*|image_.*"}[15m])) > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "Runs keep failing with {{ $labels.reason }}. Run `cairn doctor`."
      - alert: CairnStorageFails
        expr: sum by (reason) (rate(cairn_run_failures_total{reason=~"store_.*|database_.*|object_.*"}[15m])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Runs have failed with {{ $labels.reason }}. Run `cairn doctor` and `cairn check`."
      - alert: CairnBackgroundTaskFails
        expr: sum by (task) (rate(cairn_background_failures_total[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The loop {{ $labels.task }} keeps failing. The replicas log why."
      - alert: CairnReplicasAreGone
        expr: absent(cairn_queue_depth)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No replica is serving metrics."
