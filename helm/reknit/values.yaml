# The image of the operator and of the sidecars that it injects.
image:
  repository: localhost/reknit
  tag: dev
  pullPolicy: IfNotPresent

# How the operator and the sidecars print events: text or json.
logFormat: text

# Keys of node taints that announce a node's end, besides those that Reknit knows.
extraNoticeTaints: []

# The webhook's certificate. With neither of the two below, Helm makes one and keeps it.
certificate:
  # Have cert-manager issue and renew it.
  certManager: false
  # Or name a kubernetes.io/tls Secret of your own, and give its CA in PEM.
  secretName: ""
  caBundle: ""

webhook:
  # By default, the control plane of a private GKE cluster reaches only 443 and 10250.
  port: 10250
  # Take reviews only with a client certificate from this CA, in PEM. The API server must have been
  # given one first.
  clientCA: ""
  # Its common name. Empty: any.
  clientName: ""

# Close all ports of the operator's pods but those that it serves.
networkPolicy:
  enabled: false
  # Who may reach each of those, as in a NetworkPolicy's `from`. Empty: anybody.
  webhookFrom: []
  metricsFrom: []

# Have the Prometheus Operator scrape the operator and every sidecar.
podMonitor:
  enabled: false
  interval: 30s
  # Those by which your Prometheus selects PodMonitors.
  labels: {}

# A ConfigMap with a dashboard, for Grafana's sidecar to load.
dashboard:
  enabled: false
  # Empty: grafana_dashboard: "1".
  labels: {}

# The rest applies to the operator's own pods. A lost worker's replacement needs one of them.
replicas: 2
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    memory: 512Mi
imagePullSecrets: []
nodeSelector: {}
tolerations: []
# Empty: prefer different nodes, and no spot nodes.
affinity: {}
# Empty: a class that the chart makes.
priorityClassName: ""
# For a control plane that cannot reach pods, as on EKS with an overlay network.
hostNetwork: false
