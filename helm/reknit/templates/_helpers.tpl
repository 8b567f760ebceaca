{{- define "reknit.name" -}}
{{ printf "%s-operator" (.Release.Name | trunc 50 | trimSuffix "-") }}
{{- end }}

{{/* A tag of digits arrives as a number, and from a values file as a float. */}}
{{- define "reknit.image" -}}
{{- $tag := .Values.image.tag -}}
{{ .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
{{- end }}

{{- define "reknit.selector" -}}
app.kubernetes.io/name: reknit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "reknit.labels" -}}
{{ include "reknit.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "reknit.clusterMetadata" -}}
name: {{ include "reknit.name" . }}
labels:
  {{- include "reknit.labels" . | nindent 2 }}
{{- end }}

{{- define "reknit.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
{{ include "reknit.clusterMetadata" . }}
{{- end }}

{{- define "reknit.tlsSecret" -}}
{{- if .Values.certificate.certManager -}}
{{ include "reknit.name" . }}-tls
{{- else -}}
{{ .Values.certificate.secretName | default (include "reknit.name" .) }}
{{- end -}}
{{- end }}

{{/* Takes a list of the root context and a prefix for the name. */}}
{{- define "reknit.webhookMetadata" -}}
{{- $root := first . -}}
name: {{ last . }}{{ include "reknit.name" $root }}
labels:
  {{- include "reknit.labels" $root | nindent 2 }}
{{- if $root.Values.certificate.certManager }}
annotations:
  cert-manager.io/inject-ca-from: {{ $root.Release.Namespace }}/{{ include "reknit.name" $root }}
{{- end }}
{{- end }}

{{/* What all webhooks share. Takes a list of the root context and the CA, in base64. */}}
{{- define "reknit.webhook" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
clientConfig:
  {{- with last . }}
  caBundle: {{ . }}
  {{- end }}
  service:
    namespace: {{ $root.Release.Namespace | quote }}
    name: {{ include "reknit.name" $root }}
    path: /admit
{{- end }}

{{/* CEL: whether the object at this path has an annotation of Reknit's. */}}
{{- define "reknit.annotated" -}}
(has({{ . }}.metadata) && has({{ . }}.metadata.annotations) && {{ . }}.metadata.annotations.exists(key, key.startsWith('reknit.dev/')))
{{- end }}

{{/* CEL, of a pod. */}}
{{- define "reknit.enabled" -}}
(has(object.metadata.annotations) && 'reknit.dev/enabled' in object.metadata.annotations && !object.metadata.annotations['reknit.dev/enabled'].matches('(?i)^ *(false|f|no|n|off|0) *$'))
{{- end }}

{{- define "reknit.injected" -}}
(has(object.spec.volumes) && object.spec.volumes.exists(volume, volume.name == 'reknit-credentials'))
{{- end }}
