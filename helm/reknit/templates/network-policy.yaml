{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
# The API server's address differs between clusters, so egress is not confined.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "reknit.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $sources := dict "https" $policy.webhookFrom "metrics" $policy.metricsFrom }}
    - ports:
        - {port: {{ $port }}, protocol: TCP}
      {{- with $sources }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
