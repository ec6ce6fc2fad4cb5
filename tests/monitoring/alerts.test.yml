# For `promtool test rules`. In each case only the limiter named `bad` may fire.
rule_files: [../../envoy/monitoring/alerts.yml]
evaluation_interval: 15s

tests:
- interval: 15s
  input_series:
  - {series: 'tidegate_workers_lost{limiter="bad"}', values: 0x7 1x200}
  - {series: 'tidegate_controller_heartbeats{limiter="bad"}', values: 0+15x200}
  - {series: 'tidegate_workers_lost{limiter="recovered"}', values: 0x7 1x20 0x180}
  - {series: 'tidegate_controller_heartbeats{limiter="recovered"}', values: 0+15x200}
  - {series: 'tidegate_workers_lost{limiter="removed"}', values: 1x200}
  - {series: 'tidegate_controller_heartbeats{limiter="removed"}', values: 120x200}
  - {series: 'tidegate_faults{limiter="bad", fault="claim_missing"}', values: 0x7 1x200}
  - {series: 'tidegate_faults{limiter="good", fault="claim_missing"}', values: 0x200}
  alert_rule_test:
  - {alertname: TidegateWorkerTrapped, eval_time: 1m}
  - alertname: TidegateWorkerTrapped
    eval_time: 45m
    exp_alerts:
    - exp_labels: {severity: critical, limiter: bad}
      exp_annotations: {summary: "A worker of limiter bad trapped or hung, and may be admitting everything"}
  - alertname: TidegateFault
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: warning, limiter: bad, fault: claim_missing}
      exp_annotations: {summary: "Limiter bad reports claim_missing; Envoy's log has the details"}
  - {alertname: TidegateFault, eval_time: 15m}

- interval: 15s
  input_series:
  - {series: 'tidegate_controller_heartbeats{limiter="bad"}', values: 0+15x8 120x20}
  - {series: 'tidegate_requests{limiter="bad", decision="admitted"}', values: 0+100x28}
  - {series: 'tidegate_controller_heartbeats{limiter="good"}', values: 0+15x28}
  - {series: 'tidegate_requests{limiter="good", decision="admitted"}', values: 0+100x28}
  - {series: 'tidegate_controller_heartbeats{limiter="removed"}', values: 120x28}
  - {series: 'tidegate_requests{limiter="removed", decision="admitted"}', values: 900x28}
  alert_rule_test:
  - {alertname: TidegateControllerStalled, eval_time: 3m}
  - alertname: TidegateControllerStalled
    eval_time: 5m
    exp_alerts:
    - exp_labels: {severity: critical, limiter: bad}
      exp_annotations: {summary: Nothing is moving the ceilings of limiter bad}

- interval: 15s
  input_series:
  - {series: 'tidegate_config_refused{limiter="bad", instance="labelled"}', values: 1x8 0x8}
  - {series: 'tidegate_config_refused{limiter="good", instance="labelled"}', values: 0x16}
  - {series: 'tidegate_limiter_bad_config_refused{instance="plain"}', values: 1x8 0x8}
  - {series: 'tidegate_limiter_good_config_refused{instance="plain"}', values: 0x16}
  alert_rule_test:
  - alertname: TidegateConfigRefused
    eval_time: 1m
    exp_alerts:
    - exp_labels: {severity: critical, limiter: bad, instance: labelled}
      exp_annotations: {summary: "The config of limiter bad was refused, and new proxies limit nothing"}
    - exp_labels: {severity: critical, limiter: bad, instance: plain}
      exp_annotations: {summary: "The config of limiter bad was refused, and new proxies limit nothing"}
  - {alertname: TidegateConfigRefused, eval_time: 3m}

- interval: 15s
  input_series:
  - {series: 'tidegate_at_floor{limiter="bad", upstream="orders"}', values: 1x32}
  - {series: 'tidegate_controller_heartbeats{limiter="bad"}', values: 0+15x32}
  - {series: 'tidegate_at_floor{limiter="brief", upstream="orders"}', values: 1x15 0 1x15}
  - {series: 'tidegate_controller_heartbeats{limiter="brief"}', values: 0+15x32}
  - {series: 'tidegate_at_floor{limiter="removed", upstream="orders"}', values: 1x32}
  - {series: 'tidegate_controller_heartbeats{limiter="removed"}', values: 120x32}
  alert_rule_test:
  - {alertname: TidegateCeilingAtFloor, eval_time: 4m}
  - alertname: TidegateCeilingAtFloor
    eval_time: 7m
    exp_alerts:
    - exp_labels: {severity: warning, limiter: bad, upstream: orders}
      exp_annotations: {summary: The ceiling of orders is at its minimum}

- interval: 1m
  input_series:
  - {series: 'tidegate_top_client_permille{limiter="bad", instance="one-key"}', values: 950x20}
  - {series: 'tidegate_anonymous_permille{limiter="bad", instance="one-key"}', values: 0x20}
  - {series: 'tidegate_requests{limiter="bad", instance="one-key", decision="admitted"}', values: 0+6000x20}
  - {series: 'tidegate_top_client_permille{limiter="bad", instance="no-key"}', values: 950x20}
  - {series: 'tidegate_anonymous_permille{limiter="bad", instance="no-key"}', values: 950x20}
  - {series: 'tidegate_requests{limiter="bad", instance="no-key", decision="rejected"}', values: 0+6000x20}
  - {series: 'tidegate_top_client_permille{limiter="good"}', values: 300x20}
  - {series: 'tidegate_anonymous_permille{limiter="good"}', values: 100x20}
  - {series: 'tidegate_requests{limiter="good", decision="admitted"}', values: 0+6000x20}
  - {series: 'tidegate_top_client_permille{limiter="quiet"}', values: 1000x20}
  - {series: 'tidegate_anonymous_permille{limiter="quiet"}', values: 1000x20}
  - {series: 'tidegate_requests{limiter="quiet", decision="admitted"}', values: 0+10x20}
  - {series: 'tidegate_requests{limiter="quiet", decision="exempt"}', values: 0+6000x20}
  alert_rule_test:
  - {alertname: TidegateMostlyOneClient, eval_time: 10m}
  - {alertname: TidegateMostlyAnonymous, eval_time: 10m}
  - alertname: TidegateMostlyOneClient
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, limiter: bad, instance: one-key}
      exp_annotations: {summary: Over 80% of requests to limiter bad have the same key}
  - alertname: TidegateMostlyAnonymous
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, limiter: bad, instance: no-key}
      exp_annotations: {summary: Over half of requests to limiter bad have no key}

- interval: 15s
  input_series:
  - {series: 'tidegate_unrelieved{limiter="bad", upstream="orders"}', values: 2x5 1x14 0x10}
  - {series: 'tidegate_unrelieved{limiter="bad", upstream="well"}', values: 0x30}
  - {series: 'tidegate_controller_heartbeats{limiter="bad"}', values: 0+15x30}
  - {series: 'tidegate_unrelieved{limiter="brief", upstream="orders"}', values: 0x11 2x5 0x14}
  - {series: 'tidegate_controller_heartbeats{limiter="brief"}', values: 0+15x30}
  - {series: 'tidegate_unrelieved{limiter="removed", upstream="orders"}', values: 1x30}
  - {series: 'tidegate_controller_heartbeats{limiter="removed"}', values: 120x30}
  alert_rule_test:
  - {alertname: TidegateNothingShed, eval_time: 1m}
  - alertname: TidegateNothingShed
    eval_time: 4m
    exp_alerts:
    - exp_labels: {severity: warning, limiter: bad, upstream: orders}
      exp_annotations:
        summary: orders is failing or too slow, and limiter bad sheds nothing
        reason: no_effect
  - {alertname: TidegateNothingShed, eval_time: 6m}
