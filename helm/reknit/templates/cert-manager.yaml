{{- if .Values.certificate.certManager }}
{{- $name := include "reknit.name" . }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "reknit.tlsSecret" . }}
  commonName: {{ $name }}
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  # Ten years: it is its own CA, so a renewal refuses pods until the mounted Secret catches up.
  duration: 87600h
  issuerRef: {kind: Issuer, name: {{ $name }}}
{{- end }}
