apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rings.reknit.dev
spec:
  group: reknit.dev
  scope: Namespaced
  names:
    kind: Ring
    plural: rings
    singular: ring
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Active, type: integer, jsonPath: .status.active}
        - {name: Workers, type: integer, jsonPath: .spec.workers}
        - {name: Spares, type: integer, jsonPath: .status.spares}
        - {name: Step, type: integer, jsonPath: .status.step}
        - {name: Recoveries, type: integer, jsonPath: .status.recoveries}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - name: Live
          description: Whether one of its pods runs. If none does, the status is their last word.
          type: string
          jsonPath: .metadata.annotations.reknit\.dev/live
        - {name: Stalled, type: string, jsonPath: .status.stalled}
        - {name: Reason, type: string, jsonPath: .status.reason, priority: 1}
      schema:
        openAPIV3Schema:
          description: One training job. The operator makes it, and the job's sidecars keep its status.
          type: object
          required: [spec]
          properties:
            spec:
              description: What the job's first pod fixed for all the others, and the nodes that are terminating.
              type: object
              required: [workers]
              x-kubernetes-validations:
                - rule: >-
                    self.workers == oldSelf.workers
                    && (has(self.minWorkers) ? self.minWorkers : 0) == (has(oldSelf.minWorkers) ? oldSelf.minWorkers : 0)
                    && (has(self.image) ? self.image : '') == (has(oldSelf.image) ? oldSelf.image : '')
                    && (has(self.secretName) ? self.secretName : '') == (has(oldSelf.secretName) ? oldSelf.secretName : '')
                    && (has(self.job) ? self.job : '') == (has(oldSelf.job) ? oldSelf.job : '')
                    && (has(self.revision) ? self.revision : '') == (has(oldSelf.revision) ? oldSelf.revision : '')
                  message: a Ring's spec cannot change, but for doomedNodes
              properties:
                workers:
                  description: The number of slots.
                  type: integer
                  minimum: 1
                  maximum: 1024
                minWorkers:
                  description: The fewest workers that may train. If absent, all of them.
                  type: integer
                  minimum: 1
                  maximum: 1024
                doomedNodes:
                  description: For each of the job's nodes whose end is announced, the taint's key.
                  type: object
                  additionalProperties: {type: string}
                image:
                  description: The sidecar's image.
                  type: string
                secretName:
                  description: The name of the job's Secret, ServiceAccount and Role.
                  type: string
                job:
                  description: The value of reknit.dev/job, if the pods have one.
                  type: string
                revision:
                  description: The workload's revision, or a JobSet's restart attempt.
                  type: string
                checkpointFolder:
                  description: The job's own folder in a checkpoint-dir that its workload gives to several.
                  type: string
            status:
              description: The roster, which changes only by compare-and-swap.
              type: object
              x-kubernetes-preserve-unknown-fields: true
