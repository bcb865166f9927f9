# For `promtool test rules`. Each alert is quiet at first, and then fires.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="raise-scheduler"}
        values: 1 1 0x5
    alert_rule_test:
      - {alertname: RaiseDown, eval_time: 2m}
      - alertname: RaiseDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: raise-scheduler}
            exp_annotations:
              summary: A server does not answer
  - interval: 1m
    input_series:
      - series: raise_store_up
        values: 1 1 0x5
    alert_rule_test:
      - {alertname: RaiseStoreDown, eval_time: 2m}
      - alertname: RaiseStoreDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The store takes no writes
  - interval: 1m
    input_series:
      - series: raise_pools_unreadable
        values: 0 0 1x5
    alert_rule_test:
      - {alertname: RaisePoolUnreadable, eval_time: 2m}
      - alertname: RaisePoolUnreadable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A pool cannot be read from the store
  - interval: 1m
    input_series:
      - series: raise_assign_duration_seconds_bucket{instance="a", le="0.1"}
        values: 0+995x20 20850+950x30
      - series: raise_assign_duration_seconds_count{instance="a"}
        values: 0+1000x51
    alert_rule_test:
      - {alertname: RaiseSlowAnswers, eval_time: 20m}
      - alertname: RaiseSlowAnswers
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Over 1% of assignments take more than 0.1 s, or of batches or dispatches more than 0.5 s
  # The adapters send only batches.
  - interval: 1m
    input_series:
      - series: raise_assign_duration_seconds_bucket{instance="a", le="0.1"}
        values: 0x51
      - series: raise_assign_duration_seconds_count{instance="a"}
        values: 0x51
      - series: raise_assign_batch_duration_seconds_bucket{instance="a", le="0.1"}
        values: 0+500x51
      - series: raise_assign_batch_duration_seconds_bucket{instance="a", le="0.5"}
        values: 0+995x20 20850+950x30
      - series: raise_assign_batch_duration_seconds_count{instance="a"}
        values: 0+1000x51
    alert_rule_test:
      - {alertname: RaiseSlowAnswers, eval_time: 20m}
      - alertname: RaiseSlowAnswers
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Over 1% of assignments take more than 0.1 s, or of batches or dispatches more than 0.5 s
  # Many fast single calls do not hide a few slow batches.
  - interval: 1m
    input_series:
      - series: raise_assign_duration_seconds_bucket{instance="a", le="0.1"}
        values: 0+10000x20
      - series: raise_assign_duration_seconds_count{instance="a"}
        values: 0+10000x20
      - series: raise_assign_batch_duration_seconds_bucket{instance="a", le="0.5"}
        values: 0x20
      - series: raise_assign_batch_duration_seconds_count{instance="a"}
        values: 0+1x20
    alert_rule_test:
      - alertname: RaiseSlowAnswers
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Over 1% of assignments take more than 0.1 s, or of batches or dispatches more than 0.5 s
  - interval: 1m
    input_series:
      - series: raise_errors_total{code="internal_error"}
        values: 0x5 1x5
      - series: raise_errors_total{code="cycle"}
        values: 0+1x10
    alert_rule_test:
      - {alertname: RaiseInternalErrors, eval_time: 4m}
      - alertname: RaiseInternalErrors
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, code: internal_error}
            exp_annotations:
              summary: Requests have failed, by a bug or for want of memory
  - interval: 1m
    input_series:
      - series: raise_tasks_unfinished{instance="a", pool="p"}
        values: 80x10 95x10
      - series: raise_tasks_unfinished_limit{instance="a"}
        values: 100x21
    alert_rule_test:
      - {alertname: RaisePoolNearlyFull, eval_time: 10m}
      - alertname: RaisePoolNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: p}
            exp_annotations:
              summary: A pool is near its limit of unfinished tasks
  - interval: 1m
    input_series:
      - series: raise_clock_skew_seconds{pool="p"}
        values: 0.5x20 -3x20
    alert_rule_test:
      - {alertname: RaiseClockSkewed, eval_time: 20m}
      - alertname: RaiseClockSkewed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info, pool: p}
            exp_annotations:
              summary: An engine's clock differs from the service's
  - interval: 1m
    input_series:
      - series: raise_snapshots_total{outcome="failed"}
        values: 0x5 1x20 2+1x10
    alert_rule_test:
      - {alertname: RaiseSnapshotsFailing, eval_time: 20m}
      - alertname: RaiseSnapshotsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, outcome: failed}
            exp_annotations:
              summary: Snapshots keep failing, so the journal grows
  - interval: 1m
    input_series:
      - series: raise_model_fallbacks_total
        values: 0x5 1x5
    alert_rule_test:
      - {alertname: RaiseModelFailing, eval_time: 4m}
      - alertname: RaiseModelFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The model has failed, and a rule answered
  - interval: 1m
    input_series:
      - series: raise_models_damaged{pool="p"}
        values: 0 0 1 1
    alert_rule_test:
      - {alertname: RaiseModelDamaged, eval_time: 1m}
      - alertname: RaiseModelDamaged
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, pool: p}
            exp_annotations:
              summary: A stored model does not open
  - interval: 1m
    input_series:
      - series: raise_model_falling_back{pool="p"}
        values: 1x400
    alert_rule_test:
      - {alertname: RaiseModelLosesToEft, eval_time: 5h}
      - alertname: RaiseModelLosesToEft
        eval_time: 390m
        exp_alerts:
          - exp_labels: {severity: info, pool: p}
            exp_annotations:
              summary: The model loses to a rule, which answers
  - interval: 1m
    input_series:
      - series: raise_learner_restarts_total
        values: 0x5 1x200
      - series: raise_learner_failures_total{pool="p"}
        values: 0x130 1+1x60
    alert_rule_test:
      - {alertname: RaiseLearnerFailing, eval_time: 125m}
      - alertname: RaiseLearnerFailing
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The learner keeps ending, hanging or failing
  - interval: 1m
    input_series:
      - series: raise_learner_windows_waiting{pool="p"}
        values: 8x300
      - series: raise_learner_decisions_total{pool="p", source="live"}
        values: 0+9x100 900x200
      - series: raise_model_pinned{pool="p"}
        values: 0x300
    alert_rule_test:
      - {alertname: RaiseLearnerStalled, eval_time: 150m}
      - alertname: RaiseLearnerStalled
        eval_time: 230m
        exp_alerts:
          - exp_labels: {severity: warning, pool: p}
            exp_annotations:
              summary: Windows wait, and nothing is learned
  - interval: 1m
    input_series:
      - series: raise_dropped_workflows_total{reason="abandoned"}
        values: 0x5 1x5
    alert_rule_test:
      - {alertname: RaiseWorkflowsAbandoned, eval_time: 4m}
      - alertname: RaiseWorkflowsAbandoned
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: info, reason: abandoned}
            exp_annotations:
              summary: An engine has gone silent about a workflow
  - interval: 1m
    input_series:
      - series: raise_dispatch_duration_seconds_bucket{instance="a", le="0.5"}
        values: 0+995x20 20850+950x30
      - series: raise_dispatch_duration_seconds_count{instance="a"}
        values: 0+1000x51
    alert_rule_test:
      - {alertname: RaiseSlowAnswers, eval_time: 20m}
      - alertname: RaiseSlowAnswers
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Over 1% of assignments take more than 0.1 s, or of batches or dispatches more than 0.5 s
  # A long wait on a busy cluster is no fault.
  - interval: 1m
    input_series:
      - series: raise_oldest_wait_seconds{pool="p"}
        values: 4000+60x20
      - series: raise_resource_used{pool="p", resource="slots"}
        values: 8x10 0x10
      - series: raise_resource_used{pool="p", resource="gpu"}
        values: 0x20
    alert_rule_test:
      - {alertname: RaiseLineStuck, eval_time: 10m}
      - alertname: RaiseLineStuck
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, pool: p}
            exp_annotations:
              summary: A task has waited for an hour, and nothing runs
  - interval: 1m
    input_series:
      - series: raise_deadlines_missed_total{pool="p"}
        values: 0x5 1x5
    alert_rule_test:
      - {alertname: RaiseDeadlinesMissed, eval_time: 4m}
      - alertname: RaiseDeadlinesMissed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: info, pool: p}
            exp_annotations:
              summary: A workflow has finished after its deadline
  - interval: 1m
    input_series:
      - series: raise_deadlines_at_risk{pool="p"}
        values: 0 1x3 0 1x10
    alert_rule_test:
      - {alertname: RaiseDeadlineAtRisk, eval_time: 8m}
      - alertname: RaiseDeadlineAtRisk
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, pool: p}
            exp_annotations:
              summary: A running workflow may miss its deadline
  - interval: 1m
    input_series:
      - series: raise_machine_problems{pool="p", kind="cordoned"}
        values: 1x40
      - series: raise_machine_problems{pool="p", kind="overdue"}
        values: 0x19 1x20
    alert_rule_test:
      - {alertname: RaiseMachinesInTrouble, eval_time: 30m}
      - alertname: RaiseMachinesInTrouble
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, pool: p, kind: overdue}
            exp_annotations:
              summary: A machine keeps failing, has expired, or has a task that is far overdue
  - interval: 1m
    input_series:
      - series: raise_forecasts_total{outcome="failed"}
        values: 0x5 1x20 2+1x10
    alert_rule_test:
      - {alertname: RaiseForecastsFailing, eval_time: 20m}
      - alertname: RaiseForecastsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, outcome: failed}
            exp_annotations:
              summary: Forecasts keep failing, so expected finishes are old or rough
