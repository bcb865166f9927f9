# docs/guides/monitoring.md says what to do about each.
groups:
  - name: raise-scheduler
    rules:
      - alert: RaiseDown
        expr: up{job="raise-scheduler"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A server does not answer
      - alert: RaiseStoreDown
        expr: raise_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store takes no writes
      - alert: RaisePoolUnreadable
        expr: raise_pools_unreadable > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A pool cannot be read from the store
      # A batch gets 0.5 s, which is the adapters' default timeout.
      - alert: RaiseSlowAnswers
        expr: >-
          sum by (instance) (rate(raise_assign_duration_seconds_bucket{le="0.1"}[5m]))
          < 0.99 * sum by (instance) (rate(raise_assign_duration_seconds_count[5m]))
          or sum by (instance) (rate(raise_assign_batch_duration_seconds_bucket{le="0.5"}[5m]))
          < 0.99 * sum by (instance) (rate(raise_assign_batch_duration_seconds_count[5m]))
          or sum by (instance) (rate(raise_dispatch_duration_seconds_bucket{le="0.5"}[5m]))
          < 0.99 * sum by (instance) (rate(raise_dispatch_duration_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of assignments take more than 0.1 s, or of batches or dispatches more than 0.5 s
      - alert: RaiseInternalErrors
        expr: increase(raise_errors_total{code=~"internal_error|out_of_memory"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests have failed, by a bug or for want of memory
      - alert: RaisePoolNearlyFull
        expr: raise_tasks_unfinished > on (instance) group_left 0.9 * raise_tasks_unfinished_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A pool is near its limit of unfinished tasks
      - alert: RaiseLineStuck
        expr: >-
          raise_oldest_wait_seconds > 3600
          and ignoring (resource) raise_resource_used{resource="slots"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A task has waited for an hour, and nothing runs
      - alert: RaiseDeadlineAtRisk
        expr: raise_deadlines_at_risk > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A running workflow may miss its deadline
      - alert: RaiseMachinesInTrouble
        expr: raise_machine_problems{kind=~"failing|expired|overdue"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A machine keeps failing, has expired, or has a task that is far overdue
      - alert: RaiseForecastsFailing
        expr: increase(raise_forecasts_total{outcome="failed"}[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: Forecasts keep failing, so expected finishes are old or rough
      - alert: RaiseDeadlinesMissed
        expr: increase(raise_deadlines_missed_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: A workflow has finished after its deadline
      - alert: RaiseClockSkewed
        expr: abs(raise_clock_skew_seconds) > 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: An engine's clock differs from the service's
      - alert: RaiseSnapshotsFailing
        expr: increase(raise_snapshots_total{outcome="failed"}[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: Snapshots keep failing, so the journal grows
      - alert: RaiseModelFailing
        expr: increase(raise_model_fallbacks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The model has failed, and a rule answered
      - alert: RaiseModelDamaged
        expr: raise_models_damaged > 0
        labels: {severity: warning}
        annotations:
          summary: A stored model does not open
      - alert: RaiseModelLosesToEft
        expr: raise_model_falling_back == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: The model loses to a rule, which answers
      - alert: RaiseLearnerFailing
        expr: >-
          increase(raise_learner_restarts_total[2h]) > 2
          or sum without (pool) (increase(raise_learner_failures_total[2h])) > 2
        labels: {severity: warning}
        annotations:
          summary: The learner keeps ending, hanging or failing
      - alert: RaiseLearnerStalled
        expr: >-
          raise_learner_windows_waiting > 1
          and sum without (source) (increase(raise_learner_decisions_total[1h])) == 0
          and raise_model_pinned == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Windows wait, and nothing is learned
      - alert: RaiseWorkflowsAbandoned
        expr: increase(raise_dropped_workflows_total{reason="abandoned"}[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: An engine has gone silent about a workflow
