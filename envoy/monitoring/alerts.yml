# docs/observability.md says what to do about each. The labels come from stats_tags in envoy/envoy.yaml.
# A removed limiter leaves its gauges behind, so alerts on them also ask for its heartbeat.
groups:
- name: tidegate
  rules:
  # Clears once the worker is heard from again, or Envoy has replaced its VM.
  - alert: TidegateWorkerTrapped
    expr: |
      tidegate_workers_lost > 0
      and rate(tidegate_controller_heartbeats[1m]) > 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "A worker of limiter {{ $labels.limiter }} trapped or hung, and may be admitting everything"

  # This one also works without stats_tags, where the limiter is part of the metric's name.
  - alert: TidegateConfigRefused
    expr: |
      label_replace(
        {__name__=~"tidegate_(limiter_.+_)?config_refused"},
        "limiter", "$1", "__name__", "tidegate_limiter_(.+)_config_refused"
      ) == 1
    labels: {severity: critical}
    annotations:
      summary: "The config of limiter {{ $labels.limiter }} was refused, and new proxies limit nothing"

  # The traffic condition keeps a limiter that was removed from firing this.
  - alert: TidegateControllerStalled
    expr: |
      rate(tidegate_controller_heartbeats[1m]) == 0
      and sum without (rule, decision, reason) (rate(tidegate_requests[1m])) > 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: "Nothing is moving the ceilings of limiter {{ $labels.limiter }}"

  - alert: TidegateNothingShed
    expr: |
      tidegate_unrelieved > 0
      and ignoring (upstream) rate(tidegate_controller_heartbeats[1m]) > 0
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.upstream }} is failing or too slow, and limiter {{ $labels.limiter }} sheds nothing"
      reason: "{{ if eq $value 1.0 }}no_effect{{ else if eq $value 2.0 }}no_evidence{{ else }}disabled{{ end }}"

  - alert: TidegateCeilingAtFloor
    expr: |
      tidegate_at_floor == 1
      and ignoring (upstream) rate(tidegate_controller_heartbeats[1m]) > 0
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
    expr: increase(tidegate_faults[10m]) > 0
    labels: {severity: warning}
    annotations:
      summary: "Limiter {{ $labels.limiter }} reports {{ $labels.fault }}; Envoy's log has the details"
