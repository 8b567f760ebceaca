{{- $webhook := .Values.webhook | default dict }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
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
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      affinity:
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
            # By default, the control plane of a private GKE cluster reaches only 443 and 10250.
            - --port=10250
          env:
            - name: REKNIT_POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: https, containerPort: 10250}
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
