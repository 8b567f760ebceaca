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
  # To release a lost pod from its Job, and to delete one whose node is dead.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch, create, delete]
  # Some clusters ask for this of whoever makes an object that holds up a Ring's deletion.
  - apiGroups: [reknit.dev]
    resources: [rings/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To count a job's workers, and to lift a Job's backoffLimit or end it.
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
    resources: [secrets, serviceaccounts]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create]
  # Held only to be granted to sidecars: Kubernetes lets nobody grant what they lack.
  - apiGroups: [reknit.dev]
    resources: [rings/status]
    verbs: [update]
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
