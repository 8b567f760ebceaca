{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  namespace: {{ .Release.Namespace | quote }}
  name: {{ include "reknit.name" . }}
  labels:
    {{- merge (dict) .Values.podMonitor.labels (include "reknit.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "reknit.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval | quote }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  namespace: {{ .Release.Namespace | quote }}
  name: {{ include "reknit.name" . }}-sidecars
  labels:
    {{- merge (dict) .Values.podMonitor.labels (include "reknit.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchExpressions:
      - {key: reknit.dev/ring, operator: Exists}
  podMetricsEndpoints:
    - port: reknit-metrics
      interval: {{ .Values.podMonitor.interval | quote }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_reknit_dev_ring]
          targetLabel: ring
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: {{ .Release.Namespace | quote }}
  name: {{ include "reknit.name" . }}-dashboard
  labels:
    {{- merge (dict) (.Values.dashboard.labels | default (dict "grafana_dashboard" "1")) (include "reknit.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  reknit.json: |
    {{- .Files.Get "dashboards/reknit.json" | trim | nindent 4 }}
{{- end }}
