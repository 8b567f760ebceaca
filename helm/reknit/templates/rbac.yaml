apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "reknit.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "reknit.clusterMetadata" . | nindent 2 }}
rules:
  - apiGroups: [reknit.dev]
    resources: [rings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [get, list, watch]
  # To count a job's workers, and to end a Job whose Ring has failed.
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, patch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get]
  # The operator can neither read nor change these, not even those that it made.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create]
  # Held only to be granted to sidecars: Kubernetes lets nobody grant what they lack.
  - apiGroups: [reknit.dev]
    resources: [rings/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "reknit.clusterMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "reknit.name" . }}
subjects:
  - kind: ServiceAccount
    namespace: {{ .Release.Namespace | quote }}
    name: {{ include "reknit.name" . }}
---
# Whoever may view a namespace may run `kubectl get rings` in it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "reknit.name" . }}-view
  labels:
    {{- include "reknit.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [reknit.dev]
    resources: [rings]
    verbs: [get, list, watch]
