global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # List every replica. With keys, add `authorization: {credentials_file: FILE}` for a read key.
  - job_name: raise-scheduler
    static_configs:
      - targets: ["scheduler:8000"]
