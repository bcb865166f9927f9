apiVersion: 1
providers:
  - name: raise-scheduler
    type: file
    options:
      path: /etc/grafana/dashboards
