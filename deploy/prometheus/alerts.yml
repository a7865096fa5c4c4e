groups:
  - name: hotrows
    rules:
      - alert: HotrowsDown
        expr: up{job="hotrows"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: hotrows does not answer.
          action: Its log has the cause. With compose, read `deploy/compose.sh logs hotrows`, then run `make up`.

      - alert: HotrowsUnhealthy
        expr: hotrows_healthy == 0 unless hotrows_recovering + hotrows_stopping > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: hotrows runs, but its device does not answer.
          action: Read its log, and `nvidia-smi` and `dmesg` on the host, then restart it.

      - alert: HotrowsSlowRestart
        expr: hotrows_recovering + hotrows_stopping > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: hotrows has been reading or saving its tables for 30 minutes, and serves nothing.
          action: Read its log, and look at the disk with `iostat -x` and `dmesg` on the host.

      # Docker restarts a crashed server too quickly for HotrowsDown to fire.
      - alert: HotrowsKeepsRestarting
        expr: changes(process_start_time_seconds{job="hotrows"}[1h]) > 2
        labels: {severity: critical}
        annotations:
          summary: "hotrows restarted {{ $value }} times in the last hour."
          action: If that was not planned, `deploy/compose.sh logs hotrows` or `kubectl logs --previous` has the cause.

      # Some errors are excluded. Overloaded and Denied have their own alerts, cancelling a call is
      # normal, and every call fails with Unavailable while the server stops or recovers.
      - alert: HotrowsErrors
        expr: |
          sum by (instance, error) (
            rate(hotrows_errors_total{error!~"Cancelled|Denied|Overloaded"}[5m]))
          / on (instance) group_left
          sum by (instance) (rate(hotrows_request_duration_seconds_count[5m]))
          > 0.01
          unless on (instance, error)
          label_replace(min_over_time(hotrows_healthy[5m]), "error", "Unavailable", "", "") == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with {{ $labels.error }}."
          action: Read the error in the callers' logs. It says what was wrong and what to do.

      - alert: HotrowsDenied
        expr: sum by (instance) (rate(hotrows_errors_total{error="Denied"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls keep being denied.
          action: Look for a client with an old token, or one that writes with the read token.

      - alert: HotrowsSlowReads
        expr: |
          histogram_quantile(0.99, sum by (instance, op, le) (
            rate(hotrows_request_duration_seconds_bucket{op=~"lookup|pool|read"}[5m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.op }} is over 50 ms."
          action: See "Where the time goes" on the dashboard, and the hit rates of the caches.

      - alert: HotrowsSlowWrites
        expr: |
          histogram_quantile(0.99, sum by (instance, op, le) (
            rate(hotrows_request_duration_seconds_bucket{op=~"put|update|delete|write"}[5m])))
          > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.op }} is over 500 ms."
          action: See "Disk" on the dashboard. Send smaller writes, and look for scans, which they wait for.

      - alert: HotrowsOverloaded
        expr: sum by (instance) (rate(hotrows_errors_total{error="Overloaded"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: hotrows keeps turning requests away.
          action: Slow the callers, or send fewer and larger requests. A longer queue helps only bursts.

      - alert: HotrowsMemoryLow
        expr: hotrows_device_memory_free_bytes / hotrows_device_memory_total_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the device's memory is free."
          action: Drop a table, move one to the host, or raise `--memory`. See docs/sizing.md.

      - alert: HotrowsOutOfMemory
        expr: sum by (instance) (increase(hotrows_errors_total{error="OutOfMemory"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A request was refused for lack of memory.
          action: Its error says what did not fit. Delete keys or drop a table. See docs/sizing.md.

      # Each table is compared with its own history, because some tables always lack many of the
      # requested keys. The last clause ignores tables that get very few reads.
      - alert: HotrowsAbsentKeysJumped
        expr: |
          sum by (instance, table) (rate(hotrows_absent_keys_total[5m]))
          / sum by (instance, table) (rate(hotrows_rows_total{op=~"lookup|pool"}[5m]))
          > 0.1 + sum by (instance, table) (rate(hotrows_absent_keys_total[6h]))
          / sum by (instance, table) (rate(hotrows_rows_total{op=~"lookup|pool"}[6h]))
          and sum by (instance, table) (rate(hotrows_absent_keys_total[5m])) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} lacks {{ $value | humanizePercentage }} of the keys read."
          action: Check whether callers changed how they make keys, or the table's writer stopped.

      # increase() misses steps from before a table's first scrape, so the rest of the expression
      # covers new tables.
      - alert: HotrowsStepsSaturate
        expr: |
          increase(hotrows_saturated_steps_total[15m]) > 0
          or hotrows_saturated_steps_total > 0
          and count_over_time(hotrows_saturated_steps_total[15m])
          == count_over_time(hotrows_saturated_steps_total[30m])
        labels: {severity: warning}
        annotations:
          summary: "An optimizer step overflowed in table {{ $labels.table }}."
          action: Training may have diverged. Lower the learning rate, or check the gradients' scale.

      - alert: HotrowsGpuTelemetryLost
        expr: hotrows_gpu_telemetry_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: NVML does not answer, so the container may have lost its GPU.
          action: Read the log for the cause, and "If the container loses its GPU" in docs/deploying.md.

  - name: hotrows-storage
    rules:
      # With async durability, one flush covers a second of writes, and no caller waits for it.
      - alert: HotrowsSlowLogFlushes
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (
            rate(hotrows_log_flush_seconds_bucket{durability="sync"}[5m])))
          > 0.1
          or histogram_quantile(0.99, sum by (instance, le) (
            rate(hotrows_log_flush_seconds_bucket{durability="async"}[5m])))
          > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of syncing the log is {{ $value | humanizeDuration }}."
          action: Look for what else uses the disk with `iostat -x`, or move the data to a faster one.

      # With a log, writes are safe however old the snapshot is, and a quiet server may take no
      # snapshot for weeks. The `for` delay keeps the first write after a long idle period from
      # firing the alert.
      - alert: HotrowsSnapshotOld
        expr: |
          hotrows_snapshot_age_seconds > 3600 and hotrows_unsaved_tables > 0
          unless on (instance) hotrows_storage_info{durability=~"sync|async"} == 1
        for: 60m
        labels: {severity: warning}
        annotations:
          summary: "A crash would lose the writes of the last {{ $value | humanizeDuration }}."
          action: With no log, snapshots are not taken by themselves. Run `hotrows snapshot` regularly.

      # The log is removed only when its snapshot finishes, so it exceeds the limit even in normal
      # operation.
      - alert: HotrowsLogGrowing
        expr: hotrows_log_size_bytes / hotrows_log_limit_bytes > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The log is {{ $value | humanize }} times the size at which a snapshot is due."
          action: Snapshots fail, or cannot keep up. The server's log says why, or how long they take.

      # increase() misses errors that occur before the server's first scrape.
      - alert: HotrowsDiskErrors
        expr: |
          increase(hotrows_disk_errors_total[15m]) > 0
          or hotrows_disk_errors_total > 0
          and on (instance) time() - process_start_time_seconds{job="hotrows"} < 900
        labels: {severity: critical}
        annotations:
          summary: "The disk has failed hotrows, in its {{ $labels.part }}."
          action: The server's log has the cause. Free some space, or read `dmesg` on the host.

      - alert: HotrowsDiskLow
        expr: hotrows_disk_free_bytes / hotrows_disk_total_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the data's disk is free."
          action: Free some space before writes are refused. See docs/sizing.md.

      # The `for` delay allows for a snapshot in progress, which has already used its disk space.
      - alert: HotrowsNoRoomForSnapshot
        expr: hotrows_unsaved_bytes - hotrows_disk_free_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk is about {{ $value | humanize1024 }}B short for the next snapshot."
          action: Free some space. Old files stay until the new ones are whole. See docs/sizing.md.

  - name: hotrows-shards
    rules:
      # An unscheduled pod is not a Prometheus target, so HotrowsDown misses it. This alert takes
      # the clusters seen recently, and excludes each cluster in which the number of responding
      # shards equals the `shards` label.
      - alert: HotrowsShardMissing
        expr: |
          group by (cluster) (last_over_time(hotrows_shard_info[1h]))
          unless on (cluster) (
            hotrows_shard_info
            and on (cluster, shards) count_values by (cluster) ("shards",
              count by (cluster, shards) (group by (cluster, shards, shard) (hotrows_shard_info))))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} lacks a shard, so it takes no writes, and reads of that shard's keys fail."
          action: See "Shards" on the dashboard for which, and `kubectl describe pod` or its log for why.

      # Every switch is staged for a moment, so a busy cluster may always have one staged. The
      # `unless` clause excludes shards that are still completing switches.
      - alert: HotrowsSwitchStaged
        expr: |
          hotrows_staged_switches > 0
          unless on (instance) sum by (instance) (increase(hotrows_switches_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A load, a release or a rollback was cut short, and is still staged on this shard.
          action: Run `hotrows status --server SERVICE`, which settles it. See docs/scaling.md.
