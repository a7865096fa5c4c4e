apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    editable: false
    jsonData:
      # This is the scrape interval, from which Grafana derives $__rate_interval.
      timeInterval: 5s
