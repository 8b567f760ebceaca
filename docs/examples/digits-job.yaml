# Trains digits.py on four pods. `make digits-image` builds the image. Delete any pod while it runs:
# the others wait for its replacement, and the model ends with the same hash.
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    metadata:
      labels:
        app: digits
      annotations:
        reknit.dev/enabled: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: localhost/reknit-digits:dev
          # The delay leaves you half a minute to delete a pod.
          command: [python3, digits.py, --steps=300, --step-delay=0.1]
