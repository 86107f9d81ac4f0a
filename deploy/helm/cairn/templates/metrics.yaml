{{- $name := include "cairn.name" . }}
{{- if .Values.metrics.operator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: {{- include "cairn.selector" . | nindent 6 }}
  podMetricsEndpoints: [{ port: metrics }]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: { grafana_dashboard: "1" }
data:
  cairn.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
