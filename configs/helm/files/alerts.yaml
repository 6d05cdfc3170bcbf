# Prometheus loads this file as it is, for servers whose scrape job is named adapter-server. The
# chart puts its own job and namespace in the place of that selector.
groups:
  - name: adapter-server
    rules:
      - alert: AdapterServerDown
        expr: absent(up{job="adapter-server"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica answers Prometheus.
          action: Read the last lines of a replica's log, which name the cause. If it serves, check the monitor key.
      - alert: AdapterServerReplicaDown
        expr: up{job="adapter-server"} == 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been down for longer than a start takes."
          action: Read the last lines of its log, and check that its node has a free GPU and enough memory.
      - alert: AdapterServerCatalogUnreachable
        expr: adapter_server_catalog_up{job="adapter-server"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} hears of no new version, and may miss a revoked key."
          action: Check the database and the way to it. If the log names a newer release, replace this replica.
      - alert: AdapterServerRequestsFailing
        expr: >-
          sum(increase(adapter_server_failed_requests_total{job="adapter-server"}[5m]))
          > 0.05 * sum(increase(adapter_server_finished_requests_total{job="adapter-server"}[5m]))
          and sum(increase(adapter_server_failed_requests_total{job="adapter-server"}[5m])) >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests fail by no mistake of their callers.
          action: Search the log for outcome=failure. If one adapter stands out, run `adapter-server rollback NAME`.
      - alert: AdapterServerAdapterCannotLoad
        expr: increase(adapter_server_load_failures_total{job="adapter-server"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not load an adapter."
          action: Run `adapter-server check-store`, and search the log for "could not be loaded".
      - alert: AdapterServerQueueLong
        expr: min_over_time(vllm:num_requests_waiting{job="adapter-server"}[10m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests have queued on {{ $labels.instance }} without a break."
          action: Raise --max-loras if adapter_server_waiting_requests is high, and otherwise add a replica.
      - alert: AdapterServerEngineStopped
        expr: adapter_server_engine_state{job="adapter-server", state="running"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.instance }} is paused or asleep, and answers nobody."
          action: If no trainer is at work, send it POST /wake_up and POST /resume with the admin key.
      - alert: AdapterServerDiskAlmostFull
        expr: >-
          adapter_server_store_free_bytes{job="adapter-server"}
          < 0.1 * adapter_server_store_disk_bytes{job="adapter-server"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} has under 10% free, and adds will soon be refused."
          action: Grow the volume, or remove what `adapter-server list --hidden` shows. In a fleet, lower --max-cache-mib.
      - alert: AdapterServerBackupOverdue
        expr: >-
          time() - max(max_over_time(adapter_server_backup_timestamp_seconds{job="adapter-server"}[14d]) > 0)
          > 26 * 3600
        labels: {severity: warning}
        annotations:
          summary: The last whole backup is over 26 hours old.
          action: Run `adapter-server backup FOLDER`, and find out why the scheduled one has not run.
