{{- $webhook := .Values.webhook }}
{{- if or $webhook.clientCA $webhook.clientName }}
{{- if not (contains "-----BEGIN CERTIFICATE-----" $webhook.clientCA) }}
{{- fail "webhook.clientCA must be the CA in PEM: use --set-file webhook.clientCA=ca.crt" }}
{{- end }}
{{- if contains "PRIVATE KEY-----" $webhook.clientCA }}
{{- fail "webhook.clientCA holds a private key; give it only the CA's certificate" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
data:
  client-ca.crt: {{ $webhook.clientCA | quote }}
{{- end }}
