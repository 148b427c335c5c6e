# Prometheus rules for `npu-trace monitor --prometheus`. Fit the times to the job's steps.
groups:
  - name: npu-trace
    rules:
      - alert: TrainingStands
        expr: time() - npu_trace_last_step_timestamp_seconds > 600 unless npu_trace_server_idle == 1
        annotations:
          summary: "No step on rank {{ $labels.rank }} of {{ $labels.training }} for ten minutes. Try: npu-trace hang"
      - alert: Straggler
        expr: npu_trace_straggler == 1
        for: 5m
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} holds up {{ $labels.training }}. Try: npu-trace attach"
      - alert: StepsHaveSlowed
        expr: npu_trace_step_seconds{quantile="0.5"} > 1.1 * quantile_over_time(0.5, npu_trace_step_seconds{quantile="0.5"}[6h]) unless ignoring(quantile) npu_trace_server_idle
        for: 15m
        annotations:
          summary: "The steps of {{ $labels.training }} are a tenth longer than over the last six hours."
      - alert: DeviceIdles
        expr: npu_trace_idle_ratio > 0.3
        for: 15m
        annotations:
          summary: "The device of rank {{ $labels.rank }} waits for its host. Try: npu-trace attach --with-stack"
      - alert: MemoryGrows
        expr: npu_trace_memory_growth_bytes_per_second > 0
        for: 15m
        annotations:
          summary: "The memory ({{ $labels.kind }}) of rank {{ $labels.rank }} on {{ $labels.host }} grows by {{ $value | humanize1024 }}B a second."
      - alert: MemoryRunsOut
        expr: npu_trace_memory_left_seconds < 3600
        for: 2m
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} runs out of memory ({{ $labels.kind }}) in {{ $value | humanizeDuration }}. Save a checkpoint."
      - alert: DumpWritten
        expr: increase(npu_trace_dumps_total{reason!="demand"}[10m]) > 0
        annotations:
          summary: "The flight recorder on {{ $labels.instance }} has written a dump: {{ $labels.reason }}."
      - alert: FiguresIncomplete
        expr: increase(npu_trace_missing_records_total[10m]) > 0
        for: 15m
        annotations:
          summary: "npu-trace is losing records of rank {{ $labels.rank }}, so its figures are too low."
