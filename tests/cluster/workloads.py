"""Manifests that run counter.py, and the checks that go with it."""

import re
from pathlib import Path

import counter
from harness.cluster import TRAINER_IMAGE
from harness.commands import wait_for
from harness.training import RECOVERY, SMALL, Training, restarts

NAME = "counter"
WORKERS = 3
PAST_A_CHECKPOINT = 10


def template(restart_policy="Never", **settings):
    annotations = {f"reknit.dev/{key}": str(value) for key, value in settings.items()}
    command = ["python3", "-c", Path(counter.__file__).read_text()]
    trainer = {
        "name": "trainer",
        "image": TRAINER_IMAGE,
        "command": command + ["--stay"] * (restart_policy == "Always"),
        "env": [{"name": "OPENBLAS_NUM_THREADS", "value": "1"}],
    }
    return {
        "metadata": {
            "labels": {"app": NAME},
            "annotations": {"reknit.dev/enabled": "true", **SMALL, **annotations},
        },
        "spec": {"restartPolicy": restart_policy, "containers": [trainer]},
    }


def _workload(version, kind, **spec):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": NAME}, "spec": spec}


def job(pods, mode="Indexed"):
    size = {"parallelism": WORKERS, "completions": WORKERS}
    return _workload("batch/v1", "Job", template=pods, completionMode=mode, **size)


def replicated(kind):
    spec = {"replicas": WORKERS, "selector": {"matchLabels": {"app": NAME}}}
    return _workload("apps/v1", kind, template=template("Always"), **spec)


def bare_pod(name, workers=WORKERS, **spec):
    pod = {"apiVersion": "v1", "kind": "Pod", **template(job=NAME, workers=workers)}
    pod["metadata"]["name"] = name
    pod["spec"] |= spec
    return pod


class Counter(Training):
    def __init__(self, namespace, *manifests, label=NAME):
        super().__init__(namespace, label)
        for manifest in manifests:
            namespace.create(manifest)

    def await_training(self):
        """Returns the pods' names by rank, once there is a checkpoint to recover from."""
        self.await_step(PAST_A_CHECKPOINT)
        return self.members()

    def await_address(self, name):
        def addressed():
            pod = self.namespace.get(f"pod/{name}")
            return pod and "podIP" in pod["status"] and pod

        return wait_for(f"the address of {name}", addressed)

    def tell(self, pod, order):
        self.namespace.kubectl("exec", pod, "-c", "trainer", "--", "touch", f"/tmp/{order}")

    def await_recovery(self, survivors):
        for pod in survivors:
            for event in RECOVERY:
                self.await_event(pod, event)
        self.await_step(self.step() + 2)
        assert re.search(r"^rank \d+ starts from [1-9]", self.output(), re.M)

    def assert_never_restarted(self, names):
        pods = self.pods()
        for name in names:
            assert restarts(pods[name]) == {"reknit": 0, "trainer": 0}
            # reknit-exec would hide a restart from the kubelet.
            assert self.namespace.logs(name, "trainer").count("starts from") == 1

    def finish(self, through, workers=WORKERS):
        """Ends the job, and checks that every rank has the result of an undisturbed run."""
        self.tell(through, "finish")

        def endings():
            found = re.findall(r"^rank (\d+) ends at (\d+) with (\d+)$", self.output(), re.M)
            return len(found) >= workers and sorted(tuple(map(int, row)) for row in found)

        found = wait_for("every rank's result", endings)
        steps = found[0][1]
        model = counter.expected_model(workers, steps)
        assert found == [(rank, steps, model) for rank in range(workers)]
        wait_for("the Ring to finish", lambda: self.ring()["status"]["phase"] == "Finished")
