"""A training job in a namespace, seen as its user sees it: through pods, logs and its Ring."""

import contextlib
import json
import re

from .commands import ROOT, CommandError, wait_for

EXAMPLE = ROOT / "docs/examples/digits-job.yaml"
# The nodes of the local cluster have room for only a few sidecars of the default size.
SMALL = {"reknit.dev/cpu": "10m", "reknit.dev/memory": "128Mi"}
FINALIZER = "example.com/exit-code"
RECOVERY = ("peer_lost", "ring_paused", "peer_admitted", "ring_resumed")


def restarts(pod):
    """Maps each container's name to its restart count."""
    statuses = pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
    return {status["name"]: status["restartCount"] for status in statuses}


def fields(line):
    """The key=value pairs of an event."""
    return {key: value.strip('"') for key, value in re.findall(r' (\w+)=("[^"]*"|\S+)', line)}


class Training:
    """Its pods are those with the label app=NAME."""

    def __init__(self, namespace, name):
        self.namespace = namespace
        self.name = name

    def _all_pods(self):
        return self.namespace.select("pods", labelSelector=f"app={self.name}")

    def pods(self):
        return {
            pod["metadata"]["name"]: pod
            for pod in self._all_pods()
            if "deletionTimestamp" not in pod["metadata"]
        }

    def ring(self):
        pod = next(iter(self.pods().values()))
        return self.namespace.get(f"ring/{pod['metadata']['labels']['reknit.dev/ring']}")

    def status(self, pod):
        command = ("exec", pod, "-c", "reknit", "--", "reknit", "status", "--json")
        return json.loads(self.namespace.kubectl(*command))

    def members(self):
        """The pods' names, by rank."""
        return [slot.get("pod") for slot in self.ring()["status"]["slots"]]

    def output(self):
        """What the trainers have printed. A kubelet refuses a new container's log until its next
        sync, so a trainer may be missing here although it already trains."""
        text = ""
        for pod in self._all_pods():
            with contextlib.suppress(CommandError):  # it has not started, or has just gone
                text += self.namespace.logs(pod["metadata"]["name"], "trainer")
        return text

    def step(self):
        return max(map(int, re.findall(r"^step (\d+)", self.output(), re.M)), default=0)

    def await_step(self, step):
        wait_for(f"step {step} of {self.name}", lambda: self.step() >= step)

    def events(self, pod, event):
        lines = self.namespace.logs(pod, "reknit").splitlines()
        return [line for line in lines if event in line.split()[:4]]

    def await_event(self, pod, event, count=1):
        def logged():
            lines = self.events(pod, event)
            return len(lines) >= count and lines

        return wait_for(f"{event} number {count} in the log of {pod}", logged)

    def evict(self, pod):
        """As a drain does. Raises CommandError while the disruption budget forbids it."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.namespace.name}/pods/{pod}/eviction"
        return self.namespace.kubectl(
            "create", "--raw", path, "-f", "-", stdin=json.dumps(eviction)
        )

    def force_delete(self, pod):
        self.namespace.kubectl("delete", "pod", pod, "--force", "--grace-period=0")

    @contextlib.contextmanager
    def keeping(self, pod):
        """A finalizer keeps a deleted pod, so that its last status can be read."""

        def patch(change):
            self.namespace.kubectl("patch", "pod", pod, "-p", json.dumps({"metadata": change}))

        patch({"finalizers": [FINALIZER]})
        try:
            yield
        finally:
            patch({"$deleteFromPrimitiveList/finalizers": [FINALIZER]})

    def await_exit(self, pod):
        """Returns how the trainer's container ended."""

        def ended():
            (trainer,) = self.namespace.get(f"pod/{pod}")["status"]["containerStatuses"]
            return trainer["state"].get("terminated")

        return wait_for(f"the trainer of {pod} to exit", ended)

    def await_job(self, timeout=300):
        """Returns how the Job of this name ended: Complete or Failed."""

        def outcome():
            conditions = self.namespace.get(f"job/{self.name}")["status"].get("conditions", [])
            holding = {entry["type"] for entry in conditions if entry["status"] == "True"}
            return next(iter(holding & {"Complete", "Failed"}), None)

        return wait_for(f"the Job {self.name} to end", outcome, timeout)

    def hashes(self):
        return re.findall(r"^model sha256 (\w+)$", self.output(), re.M)


def start_example(namespace):
    namespace.kubectl("apply", "-f", EXAMPLE)
    return Training(namespace, "digits")


def start_variant(namespace, manifest, name, *words, command=None, settings=None):
    """An example's Job under another name, with `words` added to its command or to `command`."""
    job = json.loads(namespace.kubectl("create", "-f", manifest, "--dry-run=client", "-o", "json"))
    job["metadata"]["name"] = name
    template = job["spec"]["template"]
    template["metadata"]["labels"]["app"] = name
    template["metadata"]["annotations"] |= settings or {}
    (trainer,) = template["spec"]["containers"]
    trainer["command"] = [*(command or trainer["command"]), *words]
    namespace.create(job)
    return Training(namespace, name)


def start_undisturbed_example(namespace, manifest=EXAMPLE):
    """A copy to compare with, which does not idle between steps."""
    return start_variant(namespace, manifest, "undisturbed", "--step-delay=0", settings=SMALL)
