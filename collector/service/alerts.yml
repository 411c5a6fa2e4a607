# Prometheus alert rules for jobacct's node service. They expect the scrape job to be named jobacct, and need no token.
groups:
  - name: jobacct
    rules:
      - alert: JobacctDown
        expr: up{job="jobacct"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "jobacct on {{ $labels.instance }} cannot be scraped."
          action: Run 'jobacct doctor --health' there. While the service is down, jobs get no exact peaks or trees.

      - alert: JobacctRestarting
        expr: changes(process_start_time_seconds{job="jobacct"}[1h]) > 3
        labels: {severity: critical}
        annotations:
          summary: "jobacct on {{ $labels.instance }} has restarted {{ $value }} times in an hour."
          action: Read 'journalctl -u jobacct' there. Each restart leaves a gap in the records of running steps.

      - alert: JobacctHubStalled
        expr: jobacct_service_hub_unsent > 0 unless time() - jobacct_service_hub_delivery_time_seconds < 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} records on {{ $labels.instance }} wait for the hub."
          action: Run 'jobacct doctor --health' there. The records are kept on the node meanwhile.

      - alert: JobacctHubRefuses
        expr: increase(jobacct_service_hub_refused_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The hub refuses records from {{ $labels.instance }}."
          action: Read why in 'journalctl -u jobacct' there. Once that is mended, 'jobacct hub --import' sends them again.

      - alert: JobacctSpoolStalled
        expr: jobacct_service_spool_unsent > 0 unless time() - jobacct_service_spool_delivery_time_seconds < 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} records on {{ $labels.instance }} wait for the spool folder."
          action: Check that the folder is mounted and has room. The records are kept on the node meanwhile.

      - alert: JobacctMissesSteps
        expr: increase(jobacct_service_steps_missed_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Steps on {{ $labels.instance }} end before jobacct can follow them."
          action: Run 'jobacct doctor --health' there, and install or rebuild the SPANK plugin.

      - alert: JobacctIncompleteRecords
        expr: |
          increase(jobacct_service_steps_incomplete_total[1h]) >= 10
          and increase(jobacct_service_steps_incomplete_total[1h])
            > 0.1 * sum without (state) (increase(jobacct_service_steps_ended_total[1h]))
        for: 90m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the steps on {{ $labels.instance }} are not observed in full."
          action: Read the notes in 'jobacct report JOB' for one of them.

      - alert: JobacctFaults
        expr: increase(jobacct_service_faults_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "jobacct on {{ $labels.instance }} has met errors of its own."
          action: Read 'journalctl -u jobacct' there.

      - alert: JobacctNotWatching
        expr: jobacct_service_watching == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "jobacct on {{ $labels.instance }} polls for Slurm's cgroups."
          action: Check the setting 'slice', and raise fs.inotify.max_user_watches.

      - alert: JobacctReloadRefused
        expr: jobacct_service_reload_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "jobacct on {{ $labels.instance }} has refused its new configuration."
          action: Mend the file and run 'systemctl reload jobacct'. Until then a restart may fail.

      - alert: JobacctMixedVersions
        expr: count(count by (version) (jobacct_service_info)) > 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "The nodes run {{ $value }} releases of jobacct."
          action: Finish the upgrade, and restart the services that still run the old release.
