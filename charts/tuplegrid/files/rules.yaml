# Every replica of the service reports the same totals, hence max and not sum.
groups:
  - name: tuplegrid
    rules:
      - alert: TuplegridStageStuck
        expr: |
          max by (space, pipeline, stage) (tuplegrid_queue_depth - tuplegrid_delayed) > 0
          and max by (space, pipeline, stage) (tuplegrid_replicas_wanted) > 0
          and max by (space, pipeline, stage) (tuplegrid_replicas) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} has entries and no worker; see kubectl describe pipeline."
      - alert: TuplegridDeadLetters
        expr: max by (space, pipeline, stage) (tuplegrid_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} has {{ $value }} dead letters; see tuplegrid dead list."
      - alert: TuplegridBacklog
        expr: max by (space, pipeline, stage) (tuplegrid_queue_depth - tuplegrid_watermark_low) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} has been above its low watermark for an hour."
      - alert: TuplegridEntriesStranded
        expr: max by (space) (tuplegrid_stranded) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} entries in {{ $labels.space }} wait for a stage that is gone; see tuplegrid status."
