# Prometheus alert rules for pushweir. Test them with `promtool test rules alerts.test.yaml`.
#
# They see only the pushes that arrive. Alert on Pub/Sub's own backlog as well, as the Terraform module does.

groups:
  - name: pushweir
    rules:
      # Change the matcher if your scrape job has another name.
      - alert: PushweirDown
        expr: max by (job) (up{job=~".*pushweir.*"}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            No instance of {{ $labels.job }} answers scrapes. Check that it runs, and that admin.listen is an
            address that Prometheus can reach.

      - alert: PushweirRouteFailing
        expr: max by (job, route) (pushweir_route_state{state="failing"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            Route {{ $labels.route }} is failing, and its messages wait in Pub/Sub. Find "the route is
            failing" in the log, which gives the cause and the fix.

      - alert: PushweirRouteThrottled
        expr: max by (job, route) (avg_over_time(pushweir_route_state{state="throttled"}[5m])) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            Route {{ $labels.route }} gets more than it can store. Make its sink faster, or raise the sink's
            concurrency or batch size; if the refusals are no_room, raise the limits or add instances.

      - alert: PushweirRoutePaused
        expr: max by (job, route) (pushweir_route_state{state="paused"}) == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: >-
            Route {{ $labels.route }} is paused, and each push uses up a delivery attempt. Resume it, or pause
            the subscription itself.

      # A failing or paused route has an alert of its own.
      - alert: PushweirAckShareLow
        expr: |-
          sum by (job, route) (rate(messaging_client_consumed_messages_total{outcome="refused"}[5m]))
            / sum by (job, route) (rate(messaging_client_consumed_messages_total[5m])) > 0.01
          unless on (job, route) pushweir_route_state{state=~"failing|paused"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Route {{ $labels.route }} nacks {{ $value | humanizePercentage }} of its pushes, and over 1%
            Pub/Sub slows the whole subscription. Find "request_refused" in the log for the reason.

      - alert: PushweirSlowAcks
        expr: avg by (job, route) (pushweir_route_mean_latency_seconds) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            Route {{ $labels.route }} takes {{ $value | humanizeDuration }} to answer, and over 1 s Pub/Sub
            stops widening its push window. Look at its sinks' write time, queue and batch.linger.

      - alert: PushweirMessagesLate
        expr: |-
          sum by (job, route) (rate(pushweir_message_age_seconds_sum[5m]))
            / sum by (job, route) (rate(pushweir_message_age_seconds_count[5m])) > 600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            Messages reach route {{ $labels.route }} over 10 minutes after publication, so there is a backlog.
            If their age is not falling, look at the route's refusals and latency.

      - alert: PushweirQuarantining
        expr: sum by (job, route) (increase(messaging_client_consumed_messages_total{outcome="quarantined"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: >-
            Route {{ $labels.route }} has quarantined messages. Read why with `pushweir quarantine list`, fix
            the publisher or the route, and replay them.

      # These reach no route, so no route's state or share of acks shows them. Scanners cause some on a public
      # address: hence the floor of one in ten seconds, which suits all but the quietest subscriptions.
      - alert: PushweirPushesTurnedAway
        expr: sum by (job, reason) (rate(pushweir_refusals_total{route=""}[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            Pushes are refused as {{ $labels.reason }} before they reach a route. Find "request_refused" in the log,
            and make the audience, service_accounts, path and subscriptions match the subscription's.

      - alert: PushweirSinkDown
        expr: max by (job, sink) (pushweir_sink_breaker) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            Sink {{ $labels.sink }} takes no writes. Restore the destination, or fix the sink's settings;
            the log has its last error.

      # Keys are fetched again at their max-age, and lapse auth.keys_max_stale (12 h by default) after that.
      # Raise the threshold if your key server's max-age is 10 h or more.
      - alert: PushweirKeysStale
        expr: max by (job) (pushweir_keys_age_seconds) > 10 * 3600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            The signing keys are over 10 hours old, and once they lapse every push is refused. Check that the
            instances can reach auth.keys_url.

      - alert: PushweirReloadFailed
        expr: max by (job) (pushweir_config_rejected) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            A reload failed, so the old configuration is in use and a restart may fail. Run `pushweir check`
            on the file, fix it, and reload.
