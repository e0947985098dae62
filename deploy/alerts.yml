# For Prometheus, whose job for the daemon is to be called `turnpoint`.
groups:
  - name: turnpoint
    rules:
      - alert: TurnpointMissedAChange
        expr: increase(turnpoint_verdicts_missed_total[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "An audit found a verdict that would have saved too little. Turns that were not audited may be inexact."
      - alert: TurnpointRestoreInexact
        expr: increase(turnpoint_restores_inexact_total[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "An audited restore differed from its checkpoint. The log names what differed."
      - alert: TurnpointDown
        expr: up{job="turnpoint"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The daemon does not answer. Sandboxes run on, but nothing is saved."
      - alert: TurnpointCheckpointsFailing
        expr: increase(turnpoint_checkpoint_failures_total[10m]) > increase(turnpoint_crashes_total[10m])
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Turns are not being saved, so gates are closed. `turnpoint log` says why."
      - alert: TurnpointLeaseLost
        expr: turnpoint_leased == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The host cannot renew its lease, so its sandboxes wait or are taken over. Check its way to PostgreSQL."
      - alert: TurnpointUploadsLagging
        expr: turnpoint_upload_lag_seconds > 300
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Checkpoints over five minutes old are on this host alone, and gates close at `max-lag`. `turnpoint status` says why."
      - alert: TurnpointDiskLow
        expr: turnpoint_disk_free_bytes / turnpoint_disk_bytes < 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The state directory's disk is nearly full. Use `turnpoint gc`, or set a retention."
      - alert: TurnpointSandboxCrashed
        expr: turnpoint_sandboxes{state="crashed"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A sandbox has not come back. `turnpoint ls --all-tenants --json` says why."
      - alert: TurnpointEscalationWaiting
        expr: turnpoint_escalations_open > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A sandbox or an effect waits for a person. See `turnpoint escalations`."
      - alert: TurnpointProcessesNotSaved
        expr: increase(turnpoint_checkpoints_files_only_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Some checkpoints have files alone. `turnpoint log` names what is in the way."
      - alert: TurnpointAgentsWaiting
        expr: rate(turnpoint_exposed_seconds_sum[10m]) / ignoring(state) (turnpoint_sandboxes{state="running"} > 0) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Agents spend over 5% of their time at the gate. The host is short of cores or of disk speed."
