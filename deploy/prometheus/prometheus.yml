global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

alerting:
  alertmanagers:
    # No Alertmanager is configured until the operator adds such a file. Git ignores these files.
    - file_sd_configs:
        - files: ["alertmanagers*.yml"]

scrape_configs:
  - job_name: hotrows
    static_configs:
      - targets: ["hotrows:9464"]
