{{- $webhook := .Values.webhook }}
{{- if and .Values.hostNetwork (eq (int $webhook.port) 10250) }}
{{- fail "hostNetwork needs another webhook.port, such as 9443: the kubelet has 10250" }}
{{- end }}
{{- if not .Values.priorityClassName }}
# Above ordinary workloads: while no operator runs, no lost worker is replaced.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "reknit.clusterMetadata" . | nindent 2 }}
value: 1000000
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    # On the host's network, a new pod may need the ports of an old one.
    rollingUpdate: {maxUnavailable: {{ ternary 1 0 .Values.hostNetwork }}, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "reknit.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "reknit.labels" . | nindent 8 }}
      {{- with $webhook.clientCA }}
      # The operator reads its callers' CA once, so a new one must replace the pods.
      annotations:
        checksum/client-ca: {{ sha256sum . | quote }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "reknit.name" . }}
      priorityClassName: {{ .Values.priorityClassName | default (include "reknit.name" .) | quote }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "hostNetwork" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
        # Not on the spot nodes whose loss needs the operator.
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                  - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                  - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                  - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "reknit.selector" . | nindent 20 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "reknit.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - /usr/local/bin/reknit-operator
            - {{ printf "--image=%s" (include "reknit.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.extraNoticeTaints }}
            - {{ printf "--notice-taint=%s" . | quote }}
            {{- end }}
            - --tls-dir=/etc/reknit/tls
            {{- if $webhook.clientCA }}
            - --client-ca=/etc/reknit/callers/client-ca.crt
            {{- end }}
            {{- with $webhook.clientName }}
            - {{ printf "--client-name=%s" . | quote }}
            {{- end }}
            - --port={{ $webhook.port }}
          env:
            - name: REKNIT_POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: https, containerPort: {{ $webhook.port }}}
            - {name: metrics, containerPort: 7473}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 20
            timeoutSeconds: 15
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/reknit/tls, readOnly: true}
            {{- if $webhook.clientCA }}
            - {name: callers, mountPath: /etc/reknit/callers, readOnly: true}
            {{- end }}
      volumes:
        - name: tls
          secret:
            secretName: {{ include "reknit.tlsSecret" . | quote }}
        {{- if $webhook.clientCA }}
        - name: callers
          configMap: {name: {{ include "reknit.name" . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "reknit.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "reknit.selector" . | nindent 6 }}
