# Every replica of the service reports the same totals, hence max and not sum.
groups:
  - name: tuplegrid
    rules:
      - alert: TuplegridUnobserved
        expr: |
          max by (namespace) (last_over_time(tuplegrid_up[1d]))
          unless max by (namespace) (tuplegrid_up) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The space service is down or cannot read a space, so the other alerts are blind; check NATS.
      # A deleted Pipeline has no replicas_wanted. Its value says nothing here, since the operator may be down.
      - alert: TuplegridStageStuck
        expr: |
          max by (namespace, space, pipeline, stage) (tuplegrid_queue_depth - tuplegrid_delayed) > 0
          and max by (namespace, space, pipeline, stage) (tuplegrid_replicas) == 0
          and max by (namespace, space, pipeline, stage) (tuplegrid_replicas_wanted)
          unless on (namespace, space, pipeline) tuplegrid_paused == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} has entries and no worker; see kubectl describe pipeline."
      - alert: TuplegridDeadLetters
        expr: max by (namespace, space, pipeline, stage) (tuplegrid_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} has {{ $value }} dead letters; see tuplegrid dead list."
      - alert: TuplegridBacklog
        expr: max by (namespace, space, pipeline, stage) (tuplegrid_queue_depth - tuplegrid_watermark_low) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} has been above its low watermark for an hour."
      - alert: TuplegridEntriesStranded
        expr: max by (namespace, space) (tuplegrid_stranded) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} entries in {{ $labels.space }} wait for a stage that is gone; see tuplegrid status."
