# Runs finetune.py, an ordinary Trainer script, on two pods. `make ddp-image` builds the image, which
# has nothing of Reknit's. Evict or delete either pod while it runs: the model ends with the same
# hash. To keep the model, mount a volume and give it as --output.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        app: finetune
      annotations:
        reknit.dev/enabled: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: localhost/reknit-ddp:dev
          command: [torchrun, --nnodes=2, --nproc-per-node=1, finetune.py]
