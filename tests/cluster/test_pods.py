"""What happens inside a pod: its containers' deaths, its rights and its confinement."""

import pytest
from harness.commands import CommandError, wait_for
from harness.training import restarts
from workloads import NAME, Counter, job, template

KILLED = 137


def test_a_trainer_killed_for_memory_rejoins_through_its_sidecar(namespace):
    # Without reknit-exec the trainer is the container, whichever version of cgroups the node has.
    pods = template("OnFailure", exec="false")
    pods["spec"]["containers"][0]["resources"] = {"limits": {"memory": "128Mi"}}
    training = Counter(namespace, job(pods))
    victim, *others = training.await_training()
    epoch = training.status(victim)["epoch"]
    training.tell(victim, "exhaust-memory")

    training.await_event(victim, "trainer_lost")
    training.await_event(victim, "replay_done")
    wait_for("the restart to show", lambda: restarts(training.pods()[victim])["trainer"])
    pod = training.pods()[victim]
    assert restarts(pod) == {"reknit": 0, "trainer": 1}
    assert pod["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"] == KILLED
    assert "exhausting memory" in namespace.logs(victim, "trainer", "--previous")
    assert training.status(victim)["epoch"] == epoch
    training.assert_never_restarted(others)
    training.finish(others[0])
    assert training.await_job() == "Complete"


def test_a_sidecar_waits_for_its_role_binding(namespace):
    bindings = "count/rolebindings.rbac.authorization.k8s.io"
    namespace.kubectl("create", "quota", "no-bindings", f"--hard={bindings}=0")
    wait_for("the quota", lambda: namespace.get("quota/no-bindings")["status"].get("used"))
    training = Counter(namespace, job(template()))

    pod = next(iter(wait_for("a pod", training.pods)))
    wait_for("a refusal", lambda: "forbidden" in str(training.events(pod, "roster_unavailable")))
    # The trainer starts only after the sidecar's probe has passed.
    wait_for("the trainer", lambda: training.pods()[pod]["status"]["phase"] == "Running")
    assert not namespace.list("rolebindings")

    namespace.kubectl("delete", "quota", "no-bindings")
    training.assert_never_restarted(training.await_training())
    training.finish(pod)


def test_a_trainer_that_always_crashes_fails_the_job(namespace):
    # Under OnFailure the pods, and their logs, go with the Job's failure.
    pods = template("OnFailure")
    crash = "import reknit; world = reknit.init(); world.barrier(); import missing"
    pods["spec"]["containers"][0]["command"] = ["python3", "-c", crash]
    training = Counter(namespace, job(pods))

    assert training.await_job() == "Failed"
    (ring,) = namespace.list("rings")
    assert ring["status"]["phase"] == "Failed"
    assert "trainer" in ring["status"]["reason"]
    assert "No module named 'missing'" in ring["metadata"]["annotations"]["reknit.dev/trainer-log"]


def test_a_restricted_pod_with_two_users_and_no_token_recovers(namespace):
    enforce = "pod-security.kubernetes.io/enforce=restricted"
    namespace.cluster.kubectl("label", "namespace", namespace.name, enforce)
    with pytest.raises(CommandError, match="violates PodSecurity"):
        namespace.kubectl("run", "unconfined", "--image=localhost/none", "--dry-run=server")

    pods = template()
    pods["spec"]["automountServiceAccountToken"] = False
    pods["spec"]["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 1000123456,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    pods["spec"]["containers"][0]["securityContext"] = {
        "runAsUser": 4321,
        "runAsGroup": 4321,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    training = Counter(namespace, job(pods))
    victim, *survivors = training.await_training()

    def in_trainer(script):
        return namespace.kubectl("exec", victim, "-c", "trainer", "--", "sh", "-c", script).split()

    assert in_trainer("id -u; stat -c %u /reknit/reknit-exec") == ["4321", "1000123456"]
    assert in_trainer("find /run/secrets /etc/reknit -name token 2>/dev/null; true") == []
    training.force_delete(victim)
    training.await_recovery(survivors)
    training.finish(survivors[0])
    assert training.await_job() == "Complete"
    assert namespace.get(f"job/{NAME}")["status"]["succeeded"] == len(survivors) + 1
