"""A lost worker is replaced at once, and nothing else takes its place."""

import time

import pytest
from harness.commands import CommandError, wait_for
from test_admission import await_warning
from workloads import NAME, WORKERS, Counter, job, template

FAILURE_COUNT = "batch.kubernetes.io/job-index-failure-count"
thorough = pytest.mark.thorough


def replace(training, victim):
    """Evicts a worker, and returns the pod that has taken its slot."""
    before = training.pods()
    wait_for("the budget to allow an eviction", lambda: training.evict(victim))
    began = time.monotonic()
    (new,) = wait_for("a replacement", lambda: set(training.pods()) - set(before), interval=0.1)
    made = time.monotonic() - began
    wait_for("it to train", lambda: new in training.members() and training.steps_of(new))
    print(f"{new} was made after {made:.1f} s, and trained after {time.monotonic() - began:.1f} s")
    return new


@pytest.mark.parametrize(
    ("policy", "evictions"),
    [
        ("Never", 2),
        pytest.param("Never", 20, marks=thorough),
        pytest.param("OnFailure", 20, marks=thorough),
    ],
)
def test_evictions_never_count_against_a_job(namespace, policy, evictions):
    training = Counter(namespace, job(template(policy), backoffLimit=0))
    victim, *survivors = training.await_training()
    for _ in range(evictions):
        victim = replace(training, victim)
    if policy == "Never":
        # The Job controller's delay grows with this.
        assert training.pods()[victim]["metadata"]["annotations"][FAILURE_COUNT] == "0"
    training.assert_never_restarted(survivors)
    training.finish(survivors[0])
    assert training.await_job() == "Complete"


def test_a_pod_that_fails_by_itself_still_counts(namespace):
    pods = template()
    trainer = pods["spec"]["containers"][0]
    pods["spec"]["initContainers"] = [
        {"name": "fetch", "image": trainer["image"], "command": ["false"]}
    ]
    training = Counter(namespace, job(pods, size=2, backoffLimit=0))
    assert training.await_job() == "Failed"
    assert "its backoffLimit is 0" in await_warning(namespace, "BackoffLimitExceeded")


def test_a_spare_takes_the_slot_and_a_debug_copy_does_not(namespace):
    training = Counter(namespace, job(template(spares=1), size=3))
    victim, witness = training.await_training()
    (spare,) = set(training.pods()) - {victim, witness}
    training.await_ring(spares=1)

    image = training.pods()[victim]["spec"]["containers"][0]["image"]
    for name, flags in {"bare": (), "annotated": ("--keep-annotations",)}.items():
        debug = ("debug", victim, f"--copy-to={name}", f"--image={image}", "--profile=general")
        namespace.kubectl(*debug, *flags, "-c", "debugger", "--", "sleep", "1000")
        assert "initContainers" not in namespace.get(f"pod/{name}")["spec"]
    wait_for(
        "the debugger", lambda: namespace.kubectl("exec", "bare", "-c", "debugger", "--", "id")
    )

    wait_for("the budget to allow an eviction", lambda: training.evict(victim))
    wait_for("the spare to take the slot", lambda: set(training.members()) == {spare, witness})
    training.finish(witness, workers=2)


@thorough
def test_a_drain_of_the_node_that_holds_all_workers_takes_them_one_by_one(lone_namespace):
    namespace, cluster = lone_namespace, lone_namespace.cluster
    cluster.kubectl("cordon", "node1")
    training = Counter(namespace, job(template()))
    first = training.await_training()
    cluster.kubectl("uncordon", "node1")

    cluster.kubectl("cordon", "node2")
    wait_for("the budget to allow an eviction", lambda: training.evict(first[0]))
    with pytest.raises(CommandError, match="disruption budget"):
        training.evict(first[1])
    cluster.kubectl("drain", "node2", "--delete-emptydir-data", "--timeout=280s")

    assert {pod["spec"]["nodeName"] for pod in training.pods().values()} == {"node1"}
    members = training.await_training()
    assert len(set(members) - set(first)) == WORKERS
    assert "starts from 0" not in training.output()
    training.finish(members[0])
    assert training.await_job() == "Complete"
    assert namespace.get(f"job/{NAME}")["status"].get("failed", 0) == 0
