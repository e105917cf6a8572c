# Run with `promtool test rules alerts.test.yaml`. Samples are a minute apart.

rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: every instance must be down
    interval: 1m
    input_series:
      - series: up{job="pushweir", instance="a"}
        values: 0x60
      - series: up{job="pushweir", instance="b"}
        values: 1x9 0x50
    alert_rule_test:
      - { alertname: PushweirDown, eval_time: 14m, exp_alerts: [] }
      - alertname: PushweirDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: critical, job: pushweir }
            exp_annotations:
              summary: >-
                No instance of pushweir answers scrapes. Check that it runs, and that admin.listen is an
                address that Prometheus can reach.

  - name: one failing instance is enough, and a short failure is not
    interval: 1m
    input_series:
      - series: pushweir_route_state{job="pushweir", instance="a", route="orders", state="failing"}
        values: 0x60
      - series: pushweir_route_state{job="pushweir", instance="b", route="orders", state="failing"}
        values: 1x60
      - series: pushweir_route_state{job="pushweir", instance="a", route="audit", state="failing"}
        values: 1 1 0x58
    alert_rule_test:
      - { alertname: PushweirRouteFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: PushweirRouteFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, job: pushweir, route: orders }
            exp_annotations:
              summary: >-
                Route orders is failing, and its messages wait in Pub/Sub. Find "the route is failing" in the
                log, which gives the cause and the fix.

  - name: throttling that lasts, and not a burst
    interval: 1m
    input_series:
      - series: pushweir_route_state{job="pushweir", instance="a", route="orders", state="throttled"}
        values: 1x60
      - series: pushweir_route_state{job="pushweir", instance="a", route="audit", state="throttled"}
        values: 1x4 0x55
    alert_rule_test:
      - { alertname: PushweirRouteThrottled, eval_time: 14m, exp_alerts: [] }
      - alertname: PushweirRouteThrottled
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir, route: orders }
            exp_annotations:
              summary: >-
                Route orders gets more than it can store. Make its sink faster, or raise the sink's
                concurrency or batch size; if the refusals are no_room, raise the limits or add instances.

  - name: a forgotten pause
    interval: 1m
    input_series:
      - series: pushweir_route_state{job="pushweir", instance="a", route="orders", state="paused"}
        values: 1x60
      - series: pushweir_route_state{job="pushweir", instance="a", route="audit", state="paused"}
        values: 0x60
    alert_rule_test:
      - { alertname: PushweirRoutePaused, eval_time: 29m, exp_alerts: [] }
      - alertname: PushweirRoutePaused
        eval_time: 31m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir, route: orders }
            exp_annotations:
              summary: >-
                Route orders is paused, and each push uses up a delivery attempt. Resume it, or pause the
                subscription itself.

  - name: over 1% of nacks, unless the route is failing
    interval: 1m
    input_series:
      - series: messaging_client_consumed_messages_total{job="pushweir", instance="a", route="orders", outcome="stored"}
        values: 0+95x60
      - series: messaging_client_consumed_messages_total{job="pushweir", instance="a", route="orders", outcome="refused"}
        values: 0+5x60
      - series: messaging_client_consumed_messages_total{job="pushweir", instance="a", route="audit", outcome="stored"}
        values: 0+999x60
      - series: messaging_client_consumed_messages_total{job="pushweir", instance="a", route="audit", outcome="refused"}
        values: 0+1x60
      - series: messaging_client_consumed_messages_total{job="pushweir", instance="a", route="invoices", outcome="refused"}
        values: 0+9x60
      - series: pushweir_route_state{job="pushweir", instance="a", route="invoices", state="failing"}
        values: 1x60
    alert_rule_test:
      - { alertname: PushweirAckShareLow, eval_time: 9m, exp_alerts: [] }
      - alertname: PushweirAckShareLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir, route: orders }
            exp_annotations:
              summary: >-
                Route orders nacks 5% of its pushes, and over 1% Pub/Sub slows the whole subscription. Find
                "request_refused" in the log for the reason.

  - name: a mean latency over a second
    interval: 1m
    input_series:
      - series: pushweir_route_mean_latency_seconds{job="pushweir", instance="a", route="orders"}
        values: 2x60
      - series: pushweir_route_mean_latency_seconds{job="pushweir", instance="a", route="audit"}
        values: 0.9x60
    alert_rule_test:
      - { alertname: PushweirSlowAcks, eval_time: 14m, exp_alerts: [] }
      - alertname: PushweirSlowAcks
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir, route: orders }
            exp_annotations:
              summary: >-
                Route orders takes 2s to answer, and over 1 s Pub/Sub stops widening its push window. Look at
                its sinks' write time, queue and batch.linger.

  - name: old messages, and not an idle route
    interval: 1m
    input_series:
      - series: pushweir_message_age_seconds_sum{job="pushweir", instance="a", route="orders"}
        values: 0+9000x60
      - series: pushweir_message_age_seconds_count{job="pushweir", instance="a", route="orders"}
        values: 0+10x60
      - series: pushweir_message_age_seconds_sum{job="pushweir", instance="a", route="audit"}
        values: 0x60
      - series: pushweir_message_age_seconds_count{job="pushweir", instance="a", route="audit"}
        values: 0x60
    alert_rule_test:
      - { alertname: PushweirMessagesLate, eval_time: 14m, exp_alerts: [] }
      - alertname: PushweirMessagesLate
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir, route: orders }
            exp_annotations:
              summary: >-
                Messages reach route orders over 10 minutes after publication, so there is a backlog. If their
                age is not falling, look at the route's refusals and latency.

  - name: a single quarantined message
    interval: 1m
    input_series:
      - series: messaging_client_consumed_messages_total{job="pushweir", instance="a", route="orders", outcome="quarantined"}
        values: 0x9 1x50
      - series: messaging_client_consumed_messages_total{job="pushweir", instance="a", route="audit", outcome="quarantined"}
        values: 7x60
    alert_rule_test:
      - { alertname: PushweirQuarantining, eval_time: 9m, exp_alerts: [] }
      - alertname: PushweirQuarantining
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir, route: orders }
            exp_annotations:
              summary: >-
                Route orders has quarantined messages. Read why with `pushweir quarantine list`, fix the
                publisher or the route, and replay them.

  - name: steady refusals with no route, and not a stray one
    interval: 1m
    input_series:
      - series: pushweir_refusals_total{job="pushweir", instance="a", reason="unauthenticated"}
        values: 0+60x60
      - series: pushweir_refusals_total{job="pushweir", instance="a", reason="no_route"}
        values: 0+1x60
      - series: pushweir_refusals_total{job="pushweir", instance="a", reason="sink_down", route="orders"}
        values: 0+60x60
    alert_rule_test:
      - { alertname: PushweirPushesTurnedAway, eval_time: 14m, exp_alerts: [] }
      - alertname: PushweirPushesTurnedAway
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir, reason: unauthenticated }
            exp_annotations:
              summary: >-
                Pushes are refused as unauthenticated before they reach a route. Find "request_refused" in the log,
                and make the audience, service_accounts, path and subscriptions match the subscription's.

  - name: a breaker that goes between open and trial
    interval: 1m
    input_series:
      - series: pushweir_sink_breaker{job="pushweir", instance="a", sink="api"}
        values: 2 1 2 2 1 2x55
      - series: pushweir_sink_breaker{job="pushweir", instance="a", sink="archive"}
        values: 2 1 0x58
    alert_rule_test:
      - { alertname: PushweirSinkDown, eval_time: 4m, exp_alerts: [] }
      - alertname: PushweirSinkDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, job: pushweir, sink: api }
            exp_annotations:
              summary: >-
                Sink api takes no writes. Restore the destination, or fix the sink's settings; the log has
                its last error.

  - name: keys that are not fetched again
    interval: 1m
    input_series:
      - series: pushweir_keys_age_seconds{job="pushweir", instance="a"}
        values: 35970+60x60
    alert_rule_test:
      - { alertname: PushweirKeysStale, eval_time: 14m, exp_alerts: [] }
      - alertname: PushweirKeysStale
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir }
            exp_annotations:
              summary: >-
                The signing keys are over 10 hours old, and once they lapse every push is refused. Check that
                the instances can reach auth.keys_url.

  - name: a rejected configuration on one instance
    interval: 1m
    input_series:
      - series: pushweir_config_rejected{job="pushweir", instance="a"}
        values: 0x60
      - series: pushweir_config_rejected{job="pushweir", instance="b"}
        values: 1x60
    alert_rule_test:
      - { alertname: PushweirReloadFailed, eval_time: 4m, exp_alerts: [] }
      - alertname: PushweirReloadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: pushweir }
            exp_annotations:
              summary: >-
                A reload failed, so the old configuration is in use and a restart may fail. Run `pushweir
                check` on the file, fix it, and reload.
