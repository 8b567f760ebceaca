# Closes all of Reknit's training pods in one namespace to other namespaces, but for their metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: reknit-jobs
spec:
  podSelector:
    matchExpressions:
      - {key: reknit.dev/ring, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    # Every port, since NCCL picks its own and a trainer may serve others.
    - from:
        - podSelector: {}
    # Name your Prometheus's namespace. Add a rule like it for whatever else calls from outside,
    # such as an ingress controller for TensorBoard.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      # By number: a network plugin may not look for a port's name in an init container.
      ports:
        - {port: 7472, protocol: TCP}
