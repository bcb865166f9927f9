global:
  scrape_interval: 5s

scrape_configs:
  - job_name: raise-scheduler
    static_configs:
      - targets: ["scheduler:8000"]
