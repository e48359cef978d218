rule_files: [../../charts/tuplegrid/files/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tuplegrid_queue_depth{space="s", pipeline="p", stage="a"}', values: 9x70}
      - {series: 'tuplegrid_watermark_low{space="s", pipeline="p", stage="a"}', values: 5x70}
      - {series: 'tuplegrid_delayed{space="s", pipeline="p", stage="a"}', values: 0x70}
      - {series: 'tuplegrid_replicas_wanted{space="s", pipeline="p", stage="a"}', values: 1x70}
      - {series: 'tuplegrid_replicas{space="s", pipeline="p", stage="a"}', values: 0x9 1x60}
      - {series: 'tuplegrid_dead_letters{space="s", pipeline="p", stage="a"}', values: 0x19 2x50}
      - {series: 'tuplegrid_stranded{space="s"}', values: 0x19 4x50}
    promql_expr_test:
      - eval_time: 4m
        expr: ALERTS{alertstate="firing"}
        exp_samples: []
      - eval_time: 6m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="TuplegridStageStuck"}', value: 1}]
      - eval_time: 25m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{labels: '{alertname="TuplegridDeadLetters"}', value: 1}]
      - eval_time: 65m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TuplegridDeadLetters"}', value: 1}
          - {labels: '{alertname="TuplegridBacklog"}', value: 1}
          - {labels: '{alertname="TuplegridEntriesStranded"}', value: 1}
  - name: releases that share a Prometheus, of which one is stuck with its operator down
    interval: 1m
    input_series:
      - {series: 'tuplegrid_queue_depth{namespace="stuck", space="s", pipeline="p", stage="a"}', values: 9x20}
      - {series: 'tuplegrid_delayed{namespace="stuck", space="s", pipeline="p", stage="a"}', values: 0x20}
      - {series: 'tuplegrid_replicas{namespace="stuck", space="s", pipeline="p", stage="a"}', values: 0x20}
      - {series: 'tuplegrid_replicas_wanted{namespace="stuck", space="s", pipeline="p", stage="a"}', values: 0x20}
      - {series: 'tuplegrid_paused{namespace="stuck", space="s", pipeline="p"}', values: 0x20}
      - {series: 'tuplegrid_replicas{namespace="runs", space="s", pipeline="p", stage="a"}', values: 1x20}
      - {series: 'tuplegrid_up{namespace="runs"}', values: 1x20}
      - {series: 'tuplegrid_queue_depth{namespace="paused", space="s", pipeline="p", stage="a"}', values: 9x20}
      - {series: 'tuplegrid_delayed{namespace="paused", space="s", pipeline="p", stage="a"}', values: 0x20}
      - {series: 'tuplegrid_replicas{namespace="paused", space="s", pipeline="p", stage="a"}', values: 0x20}
      - {series: 'tuplegrid_replicas_wanted{namespace="paused", space="s", pipeline="p", stage="a"}', values: 0x20}
      - {series: 'tuplegrid_paused{namespace="paused", space="s", pipeline="p"}', values: 1x20}
      - {series: 'tuplegrid_up{namespace="no-nats"}', values: 1x3 0x17}
      - {series: 'tuplegrid_up{namespace="no-service"}', values: 1x3 stale}
    promql_expr_test:
      - eval_time: 15m
        expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="TuplegridStageStuck", namespace="stuck"}', value: 1}
          - {labels: '{alertname="TuplegridUnobserved", namespace="no-nats"}', value: 1}
          - {labels: '{alertname="TuplegridUnobserved", namespace="no-service"}', value: 1}
