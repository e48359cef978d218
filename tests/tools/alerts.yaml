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
