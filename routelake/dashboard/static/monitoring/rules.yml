# Prometheus alert rules for the gauges of `routelake dashboard`. They expect the scrape job to be named routelake.
# routelake works out the alerts about a run itself, and the dashboard's Health page has the evidence for each.
groups:
  - name: routelake
    rules:
      - alert: RoutelakeDown
        expr: up{job="routelake"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The dashboard at {{ $labels.instance }} cannot be scraped, so no other routelake alert can fire"
      - alert: RoutelakeRunUnreadable
        expr: routelake_run_unreadable > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Run {{ $labels.run }} is damaged or of a newer format: see routelake verify"
      - alert: RoutelakeStepsWentBack
        expr: routelake_alerts{kind="steps_went_back"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Run {{ $labels.run }} repeats steps without a rewind, so they count twice"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      - alert: RoutelakeCollapsingLayer
        expr: routelake_alerts{kind="collapsing_layer"} > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Layers are collapsing in run {{ $labels.run }}: {{ $value }}"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      - alert: RoutelakeRisingMismatch
        expr: routelake_alerts{kind="rising_mismatch"} > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The trainer of run {{ $labels.run }} is moving away from its rollouts"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      - alert: RoutelakeStuckRows
        expr: routelake_alerts{kind="stuck_rows"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "An engine's capture was stuck on one row in run {{ $labels.run }}"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      - alert: RoutelakeConflict
        expr: routelake_alerts{kind="conflict"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Requests whose segments disagree on the tokens in run {{ $labels.run }}: {{ $value }}"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      - alert: RoutelakeSilentWriter
        expr: routelake_alerts{kind="silent_writer"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Writers that have gone silent in run {{ $labels.run }}: {{ $value }}"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      - alert: RoutelakeUpkeepOverdue
        expr: routelake_alerts{kind="upkeep_overdue"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The upkeep of run {{ $labels.run }} is overdue"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      - alert: RoutelakeDeadExperts
        expr: routelake_alerts{kind="dead_expert"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Experts that have died in run {{ $labels.run }}: {{ $value }}"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
      # An old gap stays in the run for good, so this goes by what is new. A segment that is merely late is soon made up.
      - alert: RoutelakeMissingRouting
        expr: delta(routelake_missing_tokens[15m]) > 0.001 * clamp_min(delta(routelake_tokens[15m]), 0)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 0.1% of the new tokens of run {{ $labels.run }} have no routing"
          dashboard: "http://{{ $labels.instance }}/?page=health&run={{ $labels.run | urlquery }}"
