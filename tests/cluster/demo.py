"""Shows a recovery on a real cluster: `make demo-cluster`."""

import sys

from harness import provide
from harness.commands import wait_for
from harness.training import RECOVERY, restarts, start_example, start_undisturbed_example


def say(text):
    print(f"\n== {text}", flush=True)


def show(namespace, *command):
    print(f"$ kubectl {' '.join(command)}\n{namespace.kubectl(*command)}", end="", flush=True)


class Narrator:
    """Prints the trainers' progress, and one survivor's events, as they come."""

    def __init__(self, training):
        self.training = training
        self.witness = None
        self._told = set()

    def until(self, what, text):
        def has_told_it():
            lines = [line for line in self.training.output().splitlines() if "sha256" not in line]
            if self.witness:
                events = self.training.namespace.logs(self.witness, "reknit").splitlines()
                lines = [line for line in events if set(line.split()) & set(RECOVERY)] + lines
            for line in lines:
                if line not in self._told:
                    self._told.add(line)
                    print(f"  {line}", flush=True)
            return any(text in line for line in lines)

        wait_for(what, has_told_it, timeout=300)


def demonstrate(namespace):
    say("Training once, undisturbed, to have a model to compare with")
    undisturbed = start_undisturbed_example(namespace)
    if undisturbed.await_job() != "Complete":
        return False
    expected = undisturbed.hashes()[0]
    print(f"  model sha256 {expected}")

    say("Applying docs/examples/digits-job.yaml")
    training = start_example(namespace)
    narrator = Narrator(training)
    narrator.until("the training to start", "step 60 ")
    show(namespace, "get", "pods", "-l", "app=digits", "-o", "wide")

    victim, *survivors = training.members()
    say(f"Force-deleting {victim}, which is rank 0")
    training.force_delete(victim)
    narrator.witness = survivors[0]
    narrator.until("the training to end", "test accuracy")
    outcome = training.await_job()

    say("The outcome")
    show(namespace, "get", "pods", "-l", "app=digits")
    show(namespace, "get", "rings")
    pods, hashes = training.pods(), training.hashes()
    restarted = sum(sum(restarts(pods[name]).values()) for name in survivors)
    print(f"\nundisturbed: {expected}\nrecovered:   {' '.join(sorted(set(hashes)))}")
    return outcome == "Complete" and hashes == [expected] * len(pods) and restarted == 0


def main():
    where = "the cluster in KUBECONFIG" if provide.uses_kubeconfig() else "a new two-node cluster"
    say(f"Installing the chart on {where}")
    with provide.any_cluster() as cluster:
        namespace = cluster.new_namespace()
        succeeded = False
        try:
            succeeded = demonstrate(namespace)
        finally:
            if not succeeded:
                print(namespace.diagnostics(), file=sys.stderr)
            namespace.delete()
    if not succeeded:
        sys.exit("The job did not recover as it should.")
    say("The same model, bit for bit, and no survivor restarted")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
