{{- /* The certificate is made once, and read back at each upgrade. */}}
{{- $name := include "reknit.name" . }}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if not (and (get $tls "ca.crt") (get $tls "tls.crt") (get $tls "tls.key")) }}
{{- $ca := genCA "reknit-webhook-ca" 7300 }}
{{- $leaf := genSignedCert $name nil (list (printf "%s.%s.svc" $name .Release.Namespace)) 7300 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
{{- $common := include "reknit.webhook" (list . (get $tls "ca.crt")) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $tls | nindent 2 }}
---
# No namespace is left out: the operator's own pods have no annotation, so they never wait for it.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "reknit.clusterMetadata" . | nindent 2 }}
webhooks:
  - name: inject.reknit.dev
    {{- $common | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    sideEffects: NoneOnDryRun
    timeoutSeconds: 15
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    matchConditions:
      - name: enabled
        expression: >-
          has(object.metadata.annotations) && 'reknit.dev/enabled' in object.metadata.annotations &&
          !object.metadata.annotations['reknit.dev/enabled'].matches('(?i)^ *(false|no|off|0) *$')
---
# These only report mistakes early, so nothing waits for them while the operator is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "reknit.clusterMetadata" . | nindent 2 }}
webhooks:
  - name: pods.reknit.dev
    {{- $common | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    matchConditions:
      - name: annotated-but-not-enabled
        expression: >-
          {{ include "reknit.annotated" "object" }} &&
          !('reknit.dev/enabled' in object.metadata.annotations)
  - name: workloads.reknit.dev
    {{- $common | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    rules:
      - operations: [CREATE, UPDATE]
        apiGroups: [batch]
        apiVersions: [v1]
        resources: [jobs, cronjobs]
      - operations: [CREATE, UPDATE]
        apiGroups: [apps]
        apiVersions: [v1]
        resources: [statefulsets, deployments]
    matchConditions:
      - name: annotated
        expression: >-
          {{ include "reknit.annotated" "object" }} ||
          (request.kind.kind == 'CronJob'
          ? {{ include "reknit.annotated" "object.spec.jobTemplate.spec.template" }}
          : {{ include "reknit.annotated" "object.spec.template" }})
