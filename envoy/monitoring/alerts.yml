# docs/operations.md says what to do about each. The labels come from stats_tags in envoy/envoy.yaml.
groups:
- name: tidegate
  rules:
  # A worker that fails open stays unlimited, so this fires until the proxy restarts.
  - alert: TidegateWorkerTrapped
    expr: tidegate_faults{fault="worker_lost"} > 0
    labels: {severity: critical}
    annotations:
      summary: "A worker of limiter {{ $labels.limiter }} trapped or hung, and may be admitting everything"

  # The traffic condition keeps a limiter that was removed from firing this.
  - alert: TidegateControllerStalled
    expr: |
      rate(tidegate_controller_heartbeats[1m]) == 0
      and sum without (rule, decision, reason) (rate(tidegate_requests[1m])) > 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "Nothing is moving the ceilings of limiter {{ $labels.limiter }}"

  - alert: TidegateCeilingAtFloor
    expr: tidegate_at_floor == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "The ceiling of {{ $labels.upstream }} is at its minimum"

  - alert: TidegateMostlyOneClient
    expr: |
      tidegate_top_client_permille > 800
      and tidegate_anonymous_permille <= 500
      and sum without (rule, decision, reason) (rate(tidegate_requests{decision!="exempt"}[5m])) > 5
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Over 80% of requests to limiter {{ $labels.limiter }} have the same key"

  - alert: TidegateMostlyAnonymous
    expr: |
      tidegate_anonymous_permille > 500
      and sum without (rule, decision, reason) (rate(tidegate_requests{decision!="exempt"}[5m])) > 5
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Over half of requests to limiter {{ $labels.limiter }} have no key"

  - alert: TidegateFault
    expr: increase(tidegate_faults{fault!="worker_lost"}[10m]) > 0
    labels: {severity: warning}
    annotations:
      summary: "Limiter {{ $labels.limiter }} reports {{ $labels.fault }}; Envoy's log has the details"
