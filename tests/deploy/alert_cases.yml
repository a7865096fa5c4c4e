# This file holds the cases for `promtool test rules`. A case without exp_alerts expects no alert.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: Down for minutes, after one missed scrape
    interval: 1m
    input_series:
      - series: up{instance="a",job="hotrows"}
        values: 1 0 1 1 0 0 0 1
      - series: up{instance="b",job="other"}
        values: 0x7
    alert_rule_test:
      - {alertname: HotrowsDown, eval_time: 1m}
      - {alertname: HotrowsDown, eval_time: 2m}
      - {alertname: HotrowsDown, eval_time: 7m}
      - alertname: HotrowsDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, job: hotrows, severity: critical}
            exp_annotations:
              summary: hotrows does not answer.
              action: Its log has the cause. With compose, read `deploy/compose.sh logs hotrows`, then run `make up`.

  - name: A device that stops answering
    interval: 1m
    input_series:
      - series: hotrows_healthy{instance="a"}
        values: 1 1 0 0 0
      - series: hotrows_recovering{instance="a"}
        values: 0x4
      - series: hotrows_stopping{instance="a"}
        values: 0x4
    alert_rule_test:
      - {alertname: HotrowsUnhealthy, eval_time: 1m}
      - {alertname: HotrowsUnhealthy, eval_time: 2m}
      - alertname: HotrowsUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: hotrows runs, but its device does not answer.
              action: Read its log, and `nvidia-smi` and `dmesg` on the host, then restart it.

  - name: A long stop and a long recovery, with callers turned away throughout
    interval: 1m
    input_series:
      - series: process_start_time_seconds{instance="a",job="hotrows"}
        values: 1x9 600x30
      - series: hotrows_healthy{instance="a"}
        values: 1 1 0x19 1x18
      - series: hotrows_stopping{instance="a"}
        values: 0 0 1x7 0x30
      - series: hotrows_recovering{instance="a"}
        values: 0x9 1x11 0x18
      - series: hotrows_request_duration_seconds_count{instance="a",op="lookup"}
        values: 0 1000x8 0x11 1000+1000x18
      - series: hotrows_errors_total{instance="a",error="Unavailable"}
        values: 0x9 500+500x11 6000x18
    alert_rule_test:
      - {alertname: HotrowsUnhealthy, eval_time: 9m}
      - {alertname: HotrowsUnhealthy, eval_time: 21m}
      - {alertname: HotrowsErrors, eval_time: 21m}
      - {alertname: HotrowsErrors, eval_time: 24m}
      - {alertname: HotrowsErrors, eval_time: 28m}
      - {alertname: HotrowsSlowRestart, eval_time: 21m}
      - {alertname: HotrowsKeepsRestarting, eval_time: 25m}

  - name: A recovery that does not end
    interval: 1m
    input_series:
      - series: hotrows_stopping{instance="a"}
        values: 0x40
      - series: hotrows_recovering{instance="a"}
        values: 1x40
    alert_rule_test:
      - {alertname: HotrowsSlowRestart, eval_time: 29m}
      - alertname: HotrowsSlowRestart
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: hotrows has been reading or saving its tables for 30 minutes, and serves nothing.
              action: Read its log, and look at the disk with `iostat -x` and `dmesg` on the host.

  - name: Three restarts, with the server away in between
    interval: 1m
    input_series:
      - series: process_start_time_seconds{instance="a",job="hotrows"}
        values: 100x5 stale _x3 600x4 900x4 1200x70
    alert_rule_test:
      - {alertname: HotrowsKeepsRestarting, eval_time: 17m}
      - {alertname: HotrowsKeepsRestarting, eval_time: 80m}
      - alertname: HotrowsKeepsRestarting
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, job: hotrows, severity: critical}
            exp_annotations:
              summary: hotrows restarted 3 times in the last hour.
              action: If that was not planned, `deploy/compose.sh logs hotrows` or `kubectl logs --previous` has the cause.

  - name: Unavailable from a server that is healthy
    interval: 1m
    input_series:
      - series: hotrows_healthy{instance="a"}
        values: 1x15
      - series: hotrows_request_duration_seconds_count{instance="a",op="lookup"}
        values: 0+1000x15
      - series: hotrows_errors_total{instance="a",error="Unavailable"}
        values: 0+50x15
    alert_rule_test:
      - alertname: HotrowsErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, error: Unavailable, severity: warning}
            exp_annotations:
              summary: 5% of requests fail with Unavailable.
              action: Read the error in the callers' logs. It says what was wrong and what to do.

  - name: Loads, snapshots and rollbacks may take long
    interval: 1m
    input_series:
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="load",le="10.0"}
        values: 0x20
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="load",le="+Inf"}
        values: 0+1x20
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="snapshot",le="10.0"}
        values: 0x20
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="snapshot",le="+Inf"}
        values: 0+1x20
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="rollback",le="10.0"}
        values: 0x20
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="rollback",le="+Inf"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: HotrowsSlowReads, eval_time: 20m}
      - {alertname: HotrowsSlowWrites, eval_time: 20m}

  - name: One error is common, one is rare, and three do not count
    interval: 1m
    input_series:
      - series: hotrows_request_duration_seconds_count{instance="a",op="lookup"}
        values: 0+1000x30
      - series: hotrows_errors_total{instance="a",error="NotFound"}
        values: 0x10 50+50x19
      - series: hotrows_errors_total{instance="a",error="Conflict"}
        values: 0+5x30
      - series: hotrows_errors_total{instance="a",error="Cancelled"}
        values: 0+100x30
      - series: hotrows_errors_total{instance="a",error="Denied"}
        values: 0+100x30
      - series: hotrows_errors_total{instance="a",error="Overloaded"}
        values: 0+100x30
    alert_rule_test:
      - {alertname: HotrowsErrors, eval_time: 10m}
      - {alertname: HotrowsErrors, eval_time: 14m}
      - alertname: HotrowsErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, error: NotFound, severity: warning}
            exp_annotations:
              summary: 5% of requests fail with NotFound.
              action: Read the error in the callers' logs. It says what was wrong and what to do.

  - name: A mistyped token, then a client that keeps trying
    interval: 1m
    input_series:
      - series: hotrows_errors_total{instance="a",error="Denied"}
        values: 0 3x14 60+60x20
    alert_rule_test:
      - {alertname: HotrowsDenied, eval_time: 15m}
      - alertname: HotrowsDenied
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Calls keep being denied.
              action: Look for a client with an old token, or one that writes with the read token.

  - name: 2% of lookups are slow, and 0.5% of pools; scans may be
    interval: 1m
    input_series:
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="lookup",le="0.05"}
        values: 0+980x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="lookup",le="0.1"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="lookup",le="+Inf"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="pool",le="0.05"}
        values: 0+995x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="pool",le="0.1"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="pool",le="+Inf"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="scan",le="0.05"}
        values: 0+100x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="scan",le="0.1"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="scan",le="+Inf"}
        values: 0+1000x30
    alert_rule_test:
      - {alertname: HotrowsSlowReads, eval_time: 8m}
      - alertname: HotrowsSlowReads
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, op: lookup, severity: warning}
            exp_annotations:
              summary: The p99 of lookup is over 50 ms.
              action: See "Where the time goes" on the dashboard, and the hit rates of the caches.

  - name: 2% of updates are slow, and 0.5% of puts
    interval: 1m
    input_series:
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="update",le="0.5"}
        values: 0+980x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="update",le="1.0"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="update",le="+Inf"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="put",le="0.5"}
        values: 0+995x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="put",le="1.0"}
        values: 0+1000x30
      - series: hotrows_request_duration_seconds_bucket{instance="a",op="put",le="+Inf"}
        values: 0+1000x30
    alert_rule_test:
      - {alertname: HotrowsSlowWrites, eval_time: 8m}
      - alertname: HotrowsSlowWrites
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, op: update, severity: warning}
            exp_annotations:
              summary: The p99 of update is over 500 ms.
              action: See "Disk" on the dashboard. Send smaller writes, and look for scans, which they wait for.

  - name: One burst, then lasting overload
    interval: 15s
    input_series:
      - series: hotrows_errors_total{instance="a",error="Overloaded"}
        values: 0x4 500x35 510+10x40
    alert_rule_test:
      - {alertname: HotrowsOverloaded, eval_time: 2m}
      - {alertname: HotrowsOverloaded, eval_time: 3m}
      - {alertname: HotrowsOverloaded, eval_time: 4m}
      - alertname: HotrowsOverloaded
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: hotrows keeps turning requests away.
              action: Slow the callers, or send fewer and larger requests. A longer queue helps only bursts.

  - name: Memory fills
    interval: 1m
    input_series:
      - series: hotrows_device_memory_free_bytes{instance="a"}
        values: 11x9 5x10
      - series: hotrows_device_memory_total_bytes{instance="a"}
        values: 100x20
    alert_rule_test:
      - {alertname: HotrowsMemoryLow, eval_time: 9m}
      - {alertname: HotrowsMemoryLow, eval_time: 12m}
      - alertname: HotrowsMemoryLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Only 5% of the device's memory is free.
              action: Drop a table, move one to the host, or raise `--memory`. See docs/sizing.md.

  - name: One refusal is enough
    interval: 1m
    input_series:
      - series: hotrows_errors_total{instance="a",error="OutOfMemory"}
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: HotrowsOutOfMemory, eval_time: 4m}
      - {alertname: HotrowsOutOfMemory, eval_time: 20m}
      - alertname: HotrowsOutOfMemory
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A request was refused for lack of memory.
              action: Its error says what did not fit. Delete keys or drop a table. See docs/sizing.md.

  - name: Users jump from 1% to 50%; others always lack 60%, or are hardly read
    interval: 1m
    input_series:
      - series: hotrows_absent_keys_total{instance="a",table="users"}
        values: 0+10x120 1700+500x19
      - series: hotrows_rows_total{instance="a",table="users",op="lookup"}
        values: 0+1000x140
      - series: hotrows_absent_keys_total{instance="a",table="sparse"}
        values: 0+600x140
      - series: hotrows_rows_total{instance="a",table="sparse",op="lookup"}
        values: 0+1000x140
      - series: hotrows_absent_keys_total{instance="a",table="quiet"}
        values: 0x120 5+5x19
      - series: hotrows_rows_total{instance="a",table="quiet",op="lookup"}
        values: 0+10x140
    alert_rule_test:
      - {alertname: HotrowsAbsentKeysJumped, eval_time: 120m}
      - alertname: HotrowsAbsentKeysJumped
        eval_time: 135m
        exp_alerts:
          - exp_labels: {instance: a, table: users, severity: warning}
            exp_annotations:
              summary: users lacks 50% of the keys read.
              action: Check whether callers changed how they make keys, or the table's writer stopped.

  - name: NVML stops answering
    interval: 1m
    input_series:
      - series: hotrows_gpu_telemetry_up{instance="a"}
        values: 1 1 0x5
    alert_rule_test:
      - {alertname: HotrowsGpuTelemetryLost, eval_time: 1m}
      - {alertname: HotrowsGpuTelemetryLost, eval_time: 3m}
      - alertname: HotrowsGpuTelemetryLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: NVML does not answer, so the container may have lost its GPU.
              action: Read the log for the cause, and "If the container loses its GPU" in docs/deploying.md.

  - name: Flushes of up to 500 ms are slow for sync alone, and those of 2 s for async too
    interval: 1m
    input_series:
      - series: hotrows_log_flush_seconds_bucket{instance="a",durability="sync",le="0.25"}
        values: 0+980x20
      - series: hotrows_log_flush_seconds_bucket{instance="a",durability="sync",le="0.5"}
        values: 0+1000x20
      - series: hotrows_log_flush_seconds_bucket{instance="a",durability="sync",le="+Inf"}
        values: 0+1000x20
      - series: hotrows_log_flush_seconds_bucket{instance="b",durability="async",le="0.25"}
        values: 0+980x20
      - series: hotrows_log_flush_seconds_bucket{instance="b",durability="async",le="0.5"}
        values: 0+1000x20
      - series: hotrows_log_flush_seconds_bucket{instance="b",durability="async",le="+Inf"}
        values: 0+1000x20
      - series: hotrows_log_flush_seconds_bucket{instance="c",durability="async",le="1.0"}
        values: 0+980x20
      - series: hotrows_log_flush_seconds_bucket{instance="c",durability="async",le="2.5"}
        values: 0+1000x20
      - series: hotrows_log_flush_seconds_bucket{instance="c",durability="async",le="+Inf"}
        values: 0+1000x20
      - series: hotrows_log_flush_seconds_bucket{instance="d",durability="sync",le="0.05"}
        values: 0+980x20
      - series: hotrows_log_flush_seconds_bucket{instance="d",durability="sync",le="0.1"}
        values: 0+1000x20
      - series: hotrows_log_flush_seconds_bucket{instance="d",durability="sync",le="+Inf"}
        values: 0+1000x20
    alert_rule_test:
      - {alertname: HotrowsSlowLogFlushes, eval_time: 8m}
      - alertname: HotrowsSlowLogFlushes
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The p99 of syncing the log is 375ms.
              action: Look for what else uses the disk with `iostat -x`, or move the data to a faster one.
          - exp_labels: {instance: c, severity: warning}
            exp_annotations:
              summary: The p99 of syncing the log is 1.75s.
              action: Look for what else uses the disk with `iostat -x`, or move the data to a faster one.

  - name: Writes after a rest stay unsaved; others have a log, no writes, or snapshots
    interval: 1m
    input_series:
      - series: hotrows_storage_info{instance="a",durability="snapshots"}
        values: 1x80
      - series: hotrows_snapshot_age_seconds{instance="a"}
        values: 86400+60x80
      - series: hotrows_unsaved_tables{instance="a"}
        values: 0x9 1x70
      - series: hotrows_storage_info{instance="logged",durability="sync"}
        values: 1x80
      - series: hotrows_snapshot_age_seconds{instance="logged"}
        values: 86400+60x80
      - series: hotrows_unsaved_tables{instance="logged"}
        values: 1x80
      - series: hotrows_storage_info{instance="idle",durability="snapshots"}
        values: 1x80
      - series: hotrows_snapshot_age_seconds{instance="idle"}
        values: 86400+60x80
      - series: hotrows_unsaved_tables{instance="idle"}
        values: 0x80
      - series: hotrows_storage_info{instance="saving",durability="snapshots"}
        values: 1x80
      - series: hotrows_snapshot_age_seconds{instance="saving"}
        values: 0+60x39 0+60x40
      - series: hotrows_unsaved_tables{instance="saving"}
        values: 1x80
    alert_rule_test:
      - {alertname: HotrowsSnapshotOld, eval_time: 65m}
      - alertname: HotrowsSnapshotOld
        eval_time: 75m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A crash would lose the writes of the last 1d 1h 15m 0s.
              action: With no log, snapshots are not taken by themselves. Run `hotrows snapshot` regularly.

  - name: One slow snapshot, and then none
    interval: 1m
    input_series:
      - series: hotrows_log_size_bytes{instance="a"}
        values: 50 150 250x9 10x7 300x20
      - series: hotrows_log_limit_bytes{instance="a"}
        values: 100x40
    alert_rule_test:
      - {alertname: HotrowsLogGrowing, eval_time: 11m}
      - {alertname: HotrowsLogGrowing, eval_time: 30m}
      - alertname: HotrowsLogGrowing
        eval_time: 38m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The log is 3 times the size at which a snapshot is due.
              action: Snapshots fail, or cannot keep up. The server's log says why, or how long they take.

  - name: A step saturates in an old table, and later one does before a new table's first scrape
    interval: 1m
    input_series:
      - series: hotrows_saturated_steps_total{instance="a",table="old"}
        values: 0x19 1x80
      - series: hotrows_saturated_steps_total{instance="a",table="new"}
        values: _x60 1x40
    alert_rule_test:
      - {alertname: HotrowsStepsSaturate, eval_time: 10m}
      - alertname: HotrowsStepsSaturate
        eval_time: 21m
        exp_alerts:
          - exp_labels: {instance: a, table: old, severity: warning}
            exp_annotations:
              summary: An optimizer step overflowed in table old.
              action: Training may have diverged. Lower the learning rate, or check the gradients' scale.
      - {alertname: HotrowsStepsSaturate, eval_time: 45m}
      - alertname: HotrowsStepsSaturate
        eval_time: 62m
        exp_alerts:
          - exp_labels: {instance: a, table: new, severity: warning}
            exp_annotations:
              summary: An optimizer step overflowed in table new.
              action: Training may have diverged. Lower the learning rate, or check the gradients' scale.
      - {alertname: HotrowsStepsSaturate, eval_time: 90m}

  - name: One disk error, and after each of two restarts another before the first scrape
    interval: 1m
    input_series:
      - series: process_start_time_seconds{instance="a",job="hotrows"}
        values: 0x49 3000x29 stale _x19 6000x20
      - series: hotrows_disk_errors_total{instance="a",part="log"}
        values: 0x19 1x59 stale _x19 0x20
      - series: hotrows_disk_errors_total{instance="a",part="files"}
        values: 0x79 stale _x19 1x20
    alert_rule_test:
      - {alertname: HotrowsDiskErrors, eval_time: 5m}
      - alertname: HotrowsDiskErrors
        eval_time: 21m
        exp_alerts:
          - exp_labels: {instance: a, part: log, severity: critical}
            exp_annotations:
              summary: The disk has failed hotrows, in its log.
              action: The server's log has the cause. Free some space, or read `dmesg` on the host.
      - {alertname: HotrowsDiskErrors, eval_time: 45m}
      - alertname: HotrowsDiskErrors
        eval_time: 52m
        exp_alerts:
          - exp_labels: {instance: a, part: log, severity: critical}
            exp_annotations:
              summary: The disk has failed hotrows, in its log.
              action: The server's log has the cause. Free some space, or read `dmesg` on the host.
      - {alertname: HotrowsDiskErrors, eval_time: 70m}
      - alertname: HotrowsDiskErrors
        eval_time: 101m
        exp_alerts:
          - exp_labels: {instance: a, part: files, severity: critical}
            exp_annotations:
              summary: The disk has failed hotrows, in its files.
              action: The server's log has the cause. Free some space, or read `dmesg` on the host.
      - {alertname: HotrowsDiskErrors, eval_time: 118m}

  - name: The disk gets too full for a snapshot, and then nearly full
    interval: 1m
    input_series:
      - series: hotrows_disk_free_bytes{instance="a"}
        values: 8192x4 1024x19 512x10
      - series: hotrows_disk_total_bytes{instance="a"}
        values: 10240x35
      - series: hotrows_unsaved_bytes{instance="a"}
        values: 3072x35
    alert_rule_test:
      - {alertname: HotrowsNoRoomForSnapshot, eval_time: 15m}
      - alertname: HotrowsNoRoomForSnapshot
        eval_time: 22m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The disk is about 2kiB short for the next snapshot.
              action: Free some space. Old files stay until the new ones are whole. See docs/sizing.md.
      - {alertname: HotrowsDiskLow, eval_time: 24m}
      - {alertname: HotrowsDiskLow, eval_time: 27m}
      - alertname: HotrowsDiskLow
        eval_time: 32m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Only 5% of the data's disk is free.
              action: Free some space before writes are refused. See docs/sizing.md.

  - name: A shard that restarts, and later is gone for minutes, beside a whole cluster
    interval: 1m
    input_series:
      - series: hotrows_shard_info{instance="a",cluster="ads",shard="0",shards="2"}
        values: 1x15
      - series: hotrows_shard_info{instance="b",cluster="ads",shard="1",shards="2"}
        values: 1 1 stale 1 1 1 stale _x4 1x4
      - series: hotrows_shard_info{instance="c",cluster="feed",shard="0",shards="2"}
        values: 1x15
      - series: hotrows_shard_info{instance="d",cluster="feed",shard="1",shards="2"}
        values: 1x15
    alert_rule_test:
      - {alertname: HotrowsShardMissing, eval_time: 2m}
      - {alertname: HotrowsShardMissing, eval_time: 4m}
      - {alertname: HotrowsShardMissing, eval_time: 7m}
      - {alertname: HotrowsShardMissing, eval_time: 11m}
      - alertname: HotrowsShardMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {cluster: ads, severity: critical}
            exp_annotations:
              summary: ads lacks a shard, so it takes no writes, and reads of that shard's keys fail.
              action: See "Shards" on the dashboard for which, and `kubectl describe pod` or its log for why.

  - name: Two servers that are the same shard do not make up for another
    interval: 1m
    input_series:
      - series: hotrows_shard_info{instance="a",cluster="ads",shard="0",shards="2"}
        values: 1x5
      - series: hotrows_shard_info{instance="b",cluster="ads",shard="0",shards="2"}
        values: 1x5
    alert_rule_test:
      - alertname: HotrowsShardMissing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {cluster: ads, severity: critical}
            exp_annotations:
              summary: ads lacks a shard, so it takes no writes, and reads of that shard's keys fail.
              action: See "Shards" on the dashboard for which, and `kubectl describe pod` or its log for why.

  - name: All shards are gone for a reshard, and come back as three
    interval: 1m
    input_series:
      - series: hotrows_shard_info{instance="a",cluster="ads",shard="0",shards="2"}
        values: 1 1 stale
      - series: hotrows_shard_info{instance="b",cluster="ads",shard="1",shards="2"}
        values: 1 1 stale
      - series: hotrows_shard_info{instance="a",cluster="ads",shard="0",shards="3"}
        values: _x10 1x10
      - series: hotrows_shard_info{instance="b",cluster="ads",shard="1",shards="3"}
        values: _x10 1x10
      - series: hotrows_shard_info{instance="c",cluster="ads",shard="2",shards="3"}
        values: _x10 1x10
    alert_rule_test:
      - alertname: HotrowsShardMissing
        eval_time: 9m
        exp_alerts:
          - exp_labels: {cluster: ads, severity: critical}
            exp_annotations:
              summary: ads lacks a shard, so it takes no writes, and reads of that shard's keys fail.
              action: See "Shards" on the dashboard for which, and `kubectl describe pod` or its log for why.
      - {alertname: HotrowsShardMissing, eval_time: 10m}
      - {alertname: HotrowsShardMissing, eval_time: 20m}

  - name: A switch left staged, and a shard that keeps finishing them
    interval: 1m
    input_series:
      - series: hotrows_staged_switches{instance="a"}
        values: 0 1x14 0x4
      - series: hotrows_switches_total{instance="a",outcome="switched"}
        values: 3x15 4x4
      - series: hotrows_staged_switches{instance="b"}
        values: 1x20
      - series: hotrows_switches_total{instance="b",outcome="switched"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: HotrowsSwitchStaged, eval_time: 10m}
      - {alertname: HotrowsSwitchStaged, eval_time: 16m}
      - alertname: HotrowsSwitchStaged
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A load, a release or a rollback was cut short, and is still staged on this shard.
              action: Run `hotrows status --server SERVICE`, which settles it. See docs/scaling.md.
