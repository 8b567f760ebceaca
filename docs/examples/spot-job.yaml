# Trains digits.py on spot nodes: four workers, one spare, and checkpoints on a volume that outlives
# them all. It needs a ReadWriteMany claim called "checkpoints".
apiVersion: batch/v1
kind: Job
metadata:
  name: digits-spot
spec:
  completionMode: Indexed
  completions: 5
  parallelism: 5
  template:
    metadata:
      annotations:
        reknit.dev/enabled: "true"
        reknit.dev/spares: "1"
        reknit.dev/checkpoint-dir: /checkpoints/digits
    spec:
      restartPolicy: Never
      securityContext:
        runAsUser: 1000
        fsGroup: 1000
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
      containers:
        - name: trainer
          image: localhost/reknit-digits:dev
          command: [python3, digits.py, --steps=3000, --step-delay=0.1]
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
