# Prometheus rules. They expect every node's admin port to be scraped by a job named ringlane.
groups:
  - name: ringlane
    rules:
      - alert: RinglaneDown
        expr: up{job="ringlane"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The node does not answer scrapes.
      - alert: RinglaneNoController
        expr: max by (instance) (ringlane_has_controller) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The node hears from no controller. It is cut off, or most voters are down. See docs/cluster.md.
      - alert: RinglaneLeaderlessPartitions
        expr: max by (job) (ringlane_leaderless_partitions and on (instance) ringlane_has_controller == 1) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Partitions have no leader, so they take no reads or writes. Start the nodes that hold them.
      - alert: RinglaneDiskStalled
        expr: max by (instance) (ringlane_disk_stalled) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The node's disk or one of its shards makes no progress. Read the kernel's log.
      - alert: RinglaneNodeFenced
        expr: max by (job) (ringlane_fenced_nodes and on (instance) ringlane_has_controller == 1) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A node has no session with the controller. ringlane cluster describe names it.
      - alert: RinglaneNotReady
        expr: max by (instance) (ringlane_ready) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The node runs, but does not serve. Its /ready says why.
      - alert: RinglaneNodeUnreachable
        expr: max by (job) (ringlane_unreachable_nodes and on (instance) ringlane_has_controller == 1) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: A running node cannot be dialled by others, or cannot dial them. ringlane cluster describe names it.
      - alert: RinglaneOfflinePartitions
        expr: sum by (instance) (ringlane_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Replicas are damaged, and no other replica has repaired them. The log says why. See docs/recovery.md.
      - alert: RinglaneClockWrong
        expr: max by (instance) (ringlane_expiry_suspended) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The node's clock is not known to agree with the others', so it deletes nothing by time. Set the clocks.
      - alert: RinglaneScrubOverdue
        expr: max by (instance) (ringlane_scrub_age_seconds) > 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The scrubber has not finished a pass for two weeks, so damage may go unnoticed.
      - alert: RinglaneTooFewInSync
        expr: sum by (instance) (ringlane_under_min_in_sync_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Partitions refuse writes with acks=all. Bring the other nodes back.
      - alert: RinglaneUnderReplicated
        expr: sum by (instance) (ringlane_under_replicated_partitions) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica has been out of sync for ten minutes.
      - alert: RinglaneDiskFull
        expr: min by (instance) (ringlane_disk_spare_bytes) < 256 * 1024 * 1024 or max by (instance) (ringlane_disk_full) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Produces are refused, or soon will be. Trim a topic or add space.
      - alert: RinglaneDiskFilling
        expr: min by (instance) (predict_linear(ringlane_disk_spare_bytes[1h], 6 * 3600)) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: At this rate the disk is full within six hours.
      - alert: RinglaneSlowFlushes
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(ringlane_flush_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One flush in a hundred takes over 100 ms. Run ringlane doctor.
      - alert: RinglaneShardSaturated
        expr: rate(ringlane_busy_seconds_total[5m]) > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A shard has little time to spare. Add partitions or CPUs.
      - alert: RinglaneShardStalls
        expr: increase(ringlane_stalls_total[10m]) > 5
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: A shard keeps being held for 100 ms or more. Look for a CPU quota, or a neighbour on its core.
      - alert: RinglaneGroupFallingBehind
        expr: sum by (group) (ringlane_group_lag) > 10000 and sum by (group) (deriv(ringlane_group_lag[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The group's lag is large, and has grown for half an hour.
      - alert: RinglaneDeadLettersWaiting
        expr: sum by (group) (ringlane_queue_dead_letters_waiting) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The group's dead-letter topic is missing, not enabled or unavailable. The log says which.
      - alert: RinglaneCertificateExpiring
        expr: min by (instance, file) (ringlane_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A certificate in this file expires within two weeks. Replace the file; see docs/security.md.
      - alert: RinglaneRotationUnfinished
        expr: max by (instance, admits) (ringlane_cluster_port_exception) > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: The cluster port still admits nodes without TLS or the current secret. Do the change's last step; see docs/security.md.
      - alert: RinglaneMemoryShort
        expr: sum by (instance, pool) (rate(ringlane_memory_shortages_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Work is refused or waits because this pool has no more room. Raise --memory; see docs/operations.md.
      - alert: RinglaneUploadsBehind
        expr: max by (instance) (ringlane_upload_lag_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tiered topics' segments are not reaching the object store, and stay on the disk. The log says why.
      - alert: RinglaneBackupBehind
        expr: min(ringlane_backup_age_seconds - 3 * ringlane_backup_interval_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The latest restore point is over three intervals old. `ringlane backup describe` says why.
      - alert: RinglaneObjectLost
        expr: sum by (instance) (increase(ringlane_lost_object_reads_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: An object is missing or damaged. The log names it and its offsets; see docs/object-store.md.
      - alert: RinglaneMirrorStopped
        expr: sum by (mirror) (ringlane_mirror_stopped_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A mirror no longer copies some partitions. `ringlane mirror describe` says why; see docs/mirrors.md.
      - alert: RinglaneMirrorSourceSilent
        expr: max by (mirror) (ringlane_mirror_silence_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A mirror's source does not answer, so its lag is not known. `ringlane mirror describe` says why.
      - alert: RinglaneOAuthKeysStale
        expr: ringlane_oauth_refresh_failing > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The node cannot fetch the OAuth provider's keys, so it will refuse tokens with a new key. The log says why.
      - alert: RinglaneAuditBacklog
        expr: ringlane_audit_backlog_bytes > 1000000
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Audit records are not reaching their topic, and changes will soon be refused. Check its replicas; see docs/security.md.
