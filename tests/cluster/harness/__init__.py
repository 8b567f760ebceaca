"""Kubernetes clusters for the tests and the demo: a local one, or the one in KUBECONFIG."""
