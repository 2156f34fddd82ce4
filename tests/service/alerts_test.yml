# Input for `promtool test rules`. All 7 alerts fire in the first test case, and none fires in the second.
rule_files: [../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="bidshade"}', values: 0x120}
      - {series: 'bidshade_problems{kind="no_billing"}', values: 1x120}
      - {series: bidshade_is_learner, values: 0x120}
      - {series: 'bidshade_saving{figure="high"}', values: -3x120}
      - {series: 'bidshade_request_seconds_bucket{path="/v1/bid",le="0.005"}', values: 0+90x120}
      - {series: 'bidshade_request_seconds_bucket{path="/v1/bid",le="0.1"}', values: 0+100x120}
      - {series: 'bidshade_request_seconds_bucket{path="/v1/bid",le="+Inf"}', values: 0+100x120}
      - {series: 'bidshade_sampled_wins_total{arm="a"}', values: 0+5x120}
      - {series: 'bidshade_sampled_expected_wins_total{arm="a"}', values: 0+10x120}
      - {series: 'bidshade_budget_pace{campaign="c"}', values: 0.5x120}
      - {series: 'bidshade_budget_planned{campaign="c"}', values: 50x120}
      - {series: 'bidshade_budget_limit{campaign="c"}', values: 100x120}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 2h
        exp_samples: [{value: 7}]
  - interval: 1m
    input_series:
      - {series: 'up{job="bidshade"}', values: 1x120}
      - {series: 'bidshade_problems{kind="no_billing"}', values: 0x120}
      - {series: 'bidshade_is_learner{instance="a"}', values: 0x120}
      - {series: 'bidshade_is_learner{instance="b"}', values: 1x120}
      - {series: 'bidshade_saving{figure="high"}', values: 3x120}
      - {series: 'bidshade_request_seconds_bucket{path="/v1/bid",le="0.005"}', values: 0+100x120}
      - {series: 'bidshade_request_seconds_bucket{path="/v1/bid",le="+Inf"}', values: 0+100x120}
      - {series: 'bidshade_sampled_wins_total{arm="a"}', values: 0+9x120}
      - {series: 'bidshade_sampled_expected_wins_total{arm="a"}', values: 0+10x120}
      - {series: 'bidshade_budget_pace{campaign="c"}', values: 0.98x120}
      - {series: 'bidshade_budget_planned{campaign="c"}', values: 50x120}
      - {series: 'bidshade_budget_limit{campaign="c"}', values: 100x120}
    promql_expr_test:
      - expr: count(ALERTS) or vector(0)
        eval_time: 2h
        exp_samples: [{value: 0}]
