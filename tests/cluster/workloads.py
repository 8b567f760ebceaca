"""Manifests that run counter.py, and the checks that go with it."""

import re
from pathlib import Path

import counter
from harness.cluster import TRAINER_IMAGE
from harness.commands import wait_for
from harness.training import RECOVERY, SMALL, Training, fields, restarts

NAME = "counter"
WORKERS = 3
PAST_A_CHECKPOINT = 10
PREEMPTED = 75


def template(restart_policy="Never", **settings):
    annotations = {
        f"reknit.dev/{key.replace('_', '-')}": str(value) for key, value in settings.items()
    }
    command = ["python3", "-c", Path(counter.__file__).read_text()]
    command += ["--elastic"] * ("min_workers" in settings)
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


def job(pods, mode="Indexed", size=WORKERS, **spec):
    spec |= {"parallelism": size, "completions": size}
    return _workload("batch/v1", "Job", template=pods, completionMode=mode, **spec)


def replicated(kind, size=WORKERS, **settings):
    spec = {"replicas": size, "selector": {"matchLabels": {"app": NAME}}}
    return _workload("apps/v1", kind, template=template("Always", **settings), **spec)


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
        members = self.members()
        wait_for("every member's log", lambda: all(map(self.steps_of, filter(None, members))))
        return members

    def await_ring(self, **wanted):
        def reached():
            rings = self.namespace.list("rings")
            assert len(rings) <= 1
            return rings and wanted.items() <= rings[0].get("status", {}).items()

        wait_for(f"a Ring with {wanted}", reached)

    def steps_of(self, pod):
        """For each step that the pod has taken: its number, its manner and its contributors."""
        found = re.findall(r"^step (\d+) (\w+) by (.*)$", self.namespace.logs(pod, "trainer"), re.M)
        return [(int(step), how, [*map(int, ranks.split())]) for step, how, ranks in found]

    def await_hand_over(self, witness, old, new):
        """Checks that `new` goes on from the very step at which `old` stopped."""

        def logged():
            events = map(fields, self.events(witness, "handed_over"))
            return next((each for each in events if each["to"] == new), None)

        event = wait_for(f"a hand-over to {new}", logged)
        assert event["from"] == old
        held = int(event["step"])

        def since():
            return [step for step in self.steps_of(new) if step[0] > held]

        wait_for(f"{new} to train", lambda: len(since()) > 2)
        assert f"starts from {held}\nstep {held + 1} live" in self.namespace.logs(new, "trainer")
        assert {manner for _, manner, _ in since()} == {"live"}
        numbers = [number for number, _, _ in self.steps_of(witness)]
        assert numbers == list(range(1, len(numbers) + 1))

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
        resumed = re.compile(r"^rank \d+ starts from [1-9]", re.M)
        wait_for("a rank that starts from a checkpoint", lambda: resumed.search(self.output()))

    def assert_never_restarted(self, names):
        pods = self.pods()
        for name in names:
            assert restarts(pods[name]) == {"reknit": 0, "trainer": 0}
            # reknit-exec would hide a restart from the kubelet.
            assert self.namespace.logs(name, "trainer").count("starts from") == 1

    def finish(self, through, workers=WORKERS, elastic=False):
        """Ends the job, and checks that every rank has the result of an undisturbed run: if it is
        elastic, of one with the contributors that `through` has seen."""
        self.tell(through, "finish")

        def endings():
            found = re.findall(r"^rank (\d+) ends at (\d+) with (\d+)$", self.output(), re.M)
            return len(found) >= workers and sorted(tuple(map(int, row)) for row in found)

        found = wait_for("every rank's result", endings)
        steps = found[0][1]
        seen = [ranks for _, _, ranks in self.steps_of(through)]
        model = counter.expected_model(seen if elastic else [range(workers)] * steps)
        assert found == [(rank, steps, model) for rank in range(workers)]
        wait_for("the Ring to finish", lambda: self.ring()["status"]["phase"] == "Finished")


def start_with_a_spare(namespace, exposed, safe):
    """The worker "exposed" runs on the node `exposed`; "safe-0", "safe-1" and "spare" on `safe`."""
    homes = {"exposed": exposed, "safe-0": safe, "safe-1": safe}
    training = Counter(namespace, *(bare_pod(name, nodeName=node) for name, node in homes.items()))
    training.await_training()
    namespace.create(bare_pod("spare", nodeName=safe))
    training.await_ring(spares=1)
    return training
