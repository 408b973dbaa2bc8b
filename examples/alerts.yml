# Alert rules for Prometheus. See docs/monitoring.md. The thresholds are a place to start.
groups:
  - name: cellsched
    rules:
      - alert: CellUnreachable
        expr: max(up{job="cellsched"}) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No server gives the cell's metrics. Check the servers, PostgreSQL and the token.

      - alert: CellNotSampled
        expr: time() - max(cellsched_sample_timestamp_seconds) > 60
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The metrics are out of date. See the servers' logs.

      - alert: SchedulerDown
        expr: >
          max by (scheduler) (cellsched_scheduler_replicas) == 0
          and max by (scheduler) (cellsched_scheduler_waiting_jobs) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Jobs wait for scheduler {{ $labels.scheduler }}, which is silent."

      - alert: JobsWithoutScheduler
        expr: max(cellsched_jobs_without_scheduler) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} jobs wait for a scheduler that has not run in the last hour."

      - alert: MachinesLost
        expr: >
          max(cellsched_machines{state="lost"})
          / sum(max by (state) (cellsched_machines)) > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the machines are lost."

      - alert: SchedulerLosesRaces
        expr: >
          max by (scheduler) (
            rate(cellsched_scheduler_conflicted_transactions_total[10m])
            / rate(cellsched_scheduler_transactions_total[10m])
          ) > 0.5
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Most transactions of scheduler {{ $labels.scheduler }} lose a race."

      - alert: SchedulerSaturated
        expr: >
          max by (scheduler) (
            rate(cellsched_scheduler_decide_seconds_total[10m])
            / clamp_min(max_over_time(cellsched_scheduler_replicas[10m]), 1)
          ) > 0.9
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Scheduler {{ $labels.scheduler }} is always deciding. Add a replica."

      - alert: SchedulerMakesInvalidClaims
        expr: >
          max by (scheduler) (
            increase(cellsched_scheduler_claims_rejected_total{reason="invalid"}[15m])
          ) > 0
        labels: {severity: ticket}
        annotations:
          summary: "The policy of scheduler {{ $labels.scheduler }} has a bug: its claims do not fit."

      - alert: CellNearlyFull
        expr: >
          max(cellsched_cpu_used_cores / cellsched_cpu_capacity_cores) > 0.95
          or max(cellsched_memory_used_bytes / cellsched_memory_capacity_bytes) > 0.95
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "The cell has been {{ $value | humanizePercentage }} full for an hour."
