{{- $name := include "reknit.name" . }}
{{- $given := .Values.certificate }}
{{- $bundle := "" }}
{{- if $given.certManager }}
{{- if or $given.secretName $given.caBundle }}
{{- fail "certificate.certManager excludes certificate.secretName and certificate.caBundle" }}
{{- end }}
{{- else if or $given.secretName $given.caBundle }}
{{- if not $given.secretName }}
{{- fail "certificate.caBundle needs certificate.secretName" }}
{{- end }}
{{- if eq $given.secretName $name }}
{{- fail (printf "certificate.secretName: %s is the chart's own Secret; use another name" $name) }}
{{- end }}
{{- if not (contains "-----BEGIN CERTIFICATE-----" $given.caBundle) }}
{{- fail "certificate.caBundle must be the CA in PEM: use --set-file certificate.caBundle=ca.crt" }}
{{- end }}
{{- $bundle = b64enc $given.caBundle }}
{{- else }}
{{- /* The certificate is made once, and read back at each upgrade. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if not (and (get $tls "ca.crt") (get $tls "tls.crt") (get $tls "tls.key")) }}
{{- $ca := genCA "reknit-webhook-ca" 7300 }}
{{- $leaf := genSignedCert $name nil (list (printf "%s.%s.svc" $name .Release.Namespace)) 7300 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
{{- $bundle = get $tls "ca.crt" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $tls | nindent 2 }}
{{- end }}
{{- $common := include "reknit.webhook" (list . $bundle) }}
{{- /*
No namespace is left out: the operator's own pods have no annotation, so they never wait for it.

Until Kubernetes notices that an operator's node is dead, some calls go there and get no answer.
The API server never repeats a call, so each further entry is another try, and the last decides.

Configurations are called in the order of their names. The first try comes before a mesh's injector,
which must see the ports to leave alone, and the rest after those that may add Reknit's annotation.
*/}}
{{- range $try := until 6 }}
{{- if lt $try 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "reknit.webhookMetadata" (list $ (eq $try 0 | ternary "0-" "")) | nindent 2 }}
webhooks:
{{- end }}
  - name: inject{{ if $try }}-retry-{{ $try }}{{ end }}.reknit.dev
    {{- $common | nindent 4 }}
    failurePolicy: {{ eq $try 5 | ternary "Fail" "Ignore" }}
    reinvocationPolicy: IfNeeded
    sideEffects: None
    timeoutSeconds: {{ eq $try 5 | ternary 10 3 }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    matchConditions:
      - name: enabled-or-copied
        expression: >-
          {{ include "reknit.enabled" $ }} || {{ include "reknit.injected" $ }}
      {{- if $try }}
      - name: not-admitted-yet
        expression: >-
          !({{ include "reknit.injected" $ }} &&
          has(object.metadata.labels) && 'reknit.dev/ring' in object.metadata.labels)
      {{- end }}
{{- end }}
  # Lifts a Job's backoffLimit. If no operator answers, the controller does so later.
  - name: jobs.reknit.dev
    {{- $common | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
    matchConditions:
      - name: annotated
        expression: >-
          {{ include "reknit.annotated" "object" }} ||
          {{ include "reknit.annotated" "object.spec.template" }}
---
# These only report mistakes early, so nothing waits for them while the operator is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "reknit.webhookMetadata" (list . "") | nindent 2 }}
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
        resources: [cronjobs]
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
  - name: leaderworkersets.reknit.dev
    {{- $common | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    rules:
      - operations: [CREATE]
        apiGroups: [leaderworkerset.x-k8s.io]
        apiVersions: [v1]
        resources: [leaderworkersets]
    matchConditions:
      - name: annotated
        expression: >-
          {{ include "reknit.annotated" "object.spec.leaderWorkerTemplate.workerTemplate" }}
  - name: jobsets.reknit.dev
    {{- $common | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    rules:
      - operations: [CREATE]
        apiGroups: [jobset.x-k8s.io]
        apiVersions: [v1alpha2]
        resources: [jobsets]
    matchConditions:
      - name: annotated
        expression: >-
          object.spec.replicatedJobs.exists(job,
          {{ include "reknit.annotated" "job.template.spec.template" }})
