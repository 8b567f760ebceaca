# Trains ddp.py on two pods. `make ddp-image` builds the image. Evict or delete either pod while it
# runs: the other waits for its replacement, and the model ends with the same hash.
apiVersion: batch/v1
kind: Job
metadata:
  name: ddp
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        app: ddp
      annotations:
        reknit.dev/enabled: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: localhost/reknit-ddp:dev
          # The delay leaves you twenty seconds to evict a pod.
          command: [python3, ddp.py, --step-delay=0.08]
