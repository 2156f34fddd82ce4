# Prometheus alert rules for a scrape job named bidshade.
# Every instance reports the same cluster-wide totals, so the rules aggregate them with `max`.
groups:
  - name: bidshade
    rules:
      - alert: BidshadeDown
        expr: up{job="bidshade"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "An instance is unreachable, so its bidders fall back to their current bids."}
      - alert: BidshadeProblem
        expr: max by (kind) (bidshade_problems) > 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "Health problem {{ $labels.kind }}: see /healthz for the cause and the remedy."}
      - alert: BidshadeNoLearner
        expr: max(bidshade_is_learner) == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "No instance is the leader, so models are not trained and spend is not recorded."}
      - alert: BidshadeLosingMoney
        expr: max(bidshade_saving{figure="high"}) < 0
        for: 10m
        labels: {severity: page}
        annotations: {summary: "The confidence interval of the saving against the holdout is entirely below 0."}
      - alert: BidshadeSlowBids
        expr: >
          histogram_quantile(0.99, sum by (le, instance)
          (rate(bidshade_request_seconds_bucket{path=~"/v1/bid|/v1/openrtb|/v1/route"}[5m]))) > 0.005
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "The 99th-percentile bid latency is above 5 ms."}
      - alert: BidshadeModelOff
        expr: >
          abs(ln(max by (arm) (increase(bidshade_sampled_wins_total[1h]) + 1)
          / max by (arm) (increase(bidshade_sampled_expected_wins_total[1h]) + 1))) > 0.4
          and max by (arm) (increase(bidshade_sampled_expected_wins_total[1h])) > 100
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "Observed and predicted wins of arm {{ $labels.arm }} differ by a factor above exp(0.4), about 1.5."}
      - alert: BidshadeBudgetOffPlan
        expr: >
          abs(max by (campaign) (bidshade_budget_pace) - 1) > 0.2
          and max by (campaign) (bidshade_budget_planned / bidshade_budget_limit) > 0.25
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "The spend of campaign {{ $labels.campaign }} differs from its plan by more than 20%."}
