name: raise-scheduler

services:
  scheduler:
    build: .
    environment:
      RAISE_REDIS_URL: redis://redis:6379/0
      RAISE_LOG_FORMAT: json
      # The port is published on loopback only. Set RAISE_API_KEY before you publish it further.
      RAISE_ALLOW_NO_KEY: "true"
    ports:
      - "127.0.0.1:8000:8000"
    depends_on:
      redis:
        condition: service_healthy
    init: true
    restart: unless-stopped

  redis:
    image: redis:7.4
    # Evicting a key would lose a journal.
    command: ["redis-server", "--appendonly", "yes", "--maxmemory-policy", "noeviction"]
    volumes:
      - redis:/data
    healthcheck:
      # While it loads its data, Redis answers with an error, and redis-cli still exits with 0.
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      timeout: 2s
      retries: 60
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/raise-scheduler.json
    ports:
      - "127.0.0.1:3000:3000"
    volumes:
      - ./deploy/grafana/datasources.yml:/etc/grafana/provisioning/datasources/raise.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/raise.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/raise-scheduler.json:ro
    restart: unless-stopped

volumes:
  prometheus:
  redis:
