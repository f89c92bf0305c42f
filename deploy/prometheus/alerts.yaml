# NexJob judges its own health, and the first two rules forward that: see docs/guides/health.md for each `kind`.
# The label `namespace` keeps staging apart from production where Prometheus adds it, and does no harm elsewhere.
groups:
  - name: nexjob
    rules:
      - alert: NexJobCritical
        expr: max by (namespace, app, kind, subject) (nexjob_alert{severity="critical"}) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.app }}: {{ $labels.kind }} {{ $labels.subject }}"
          description: "`nexjob status` gives the cause, since when, and the next step."

      - alert: NexJobWarning
        expr: max by (namespace, app, kind, subject) (nexjob_alert{severity="warning"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }}: {{ $labels.kind }} {{ $labels.subject }}"
          description: "`nexjob status` gives the cause, since when, and the next step."

      - alert: NexJobNotReporting
        # Every process reports nexjob_alerts, also while it has none and while its store is down.
        expr: |
          max by (namespace, app) (max_over_time(nexjob_alerts[1d]))
          unless max by (namespace, app) (nexjob_alerts)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No process of {{ $labels.app }} reports its health any more.

      - alert: NexJobBindingSilent
        # Only you know how long your senders may be quiet.
        expr: sum by (namespace, app, binding) (rate(nexjob_binding_messages_total[10m])) == 0
        for: 50m
        labels: {severity: warning}
        annotations:
          summary: The binding {{ $labels.binding }} of {{ $labels.app }} has had no message for an hour.
