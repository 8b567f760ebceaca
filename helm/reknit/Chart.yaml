apiVersion: v2
name: reknit
description: Elastic training for Kubernetes. A preempted pod rejoins, and the others do not restart.
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
