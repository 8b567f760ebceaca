"""Each kind of workload trains, and recovers from the loss of a pod."""

import pytest
from workloads import NAME, PREEMPTED, WORKERS, Counter, bare_pod, job, replicated, template


def test_a_stateful_set_pod_returns_ten_times_under_one_name(namespace):
    training = Counter(namespace, replicated("StatefulSet"))
    victim, *survivors = training.await_training()
    assert [victim, *survivors] == [f"{NAME}-{index}" for index in range(WORKERS)]
    lives = [training.pods()[victim]]
    for life in range(1, 11):
        resumed = len(training.events(survivors[0], "ring_resumed"))
        training.force_delete(victim)
        training.await_event(survivors[0], "peer_admitted", life)
        training.await_event(survivors[0], "ring_resumed", resumed + 1)
        lives.append(training.await_address(victim))

    assert len({pod["metadata"]["uid"] for pod in lives}) == len(lives)
    assert len({pod["status"]["podIP"] for pod in lives}) > 1
    training.await_recovery(survivors)
    training.assert_never_restarted(survivors)
    training.finish(survivors[0])


def test_a_plain_job_recovers_and_completes(namespace):
    pods = template()
    # The worker sees its deletion and leaves, while this still runs in the trainer's container.
    hook = ["sh", "-c", "sleep 5; echo the hook has ended >/dev/termination-log"]
    pods["spec"]["containers"][0]["lifecycle"] = {"preStop": {"exec": {"command": hook}}}
    pods["spec"]["terminationGracePeriodSeconds"] = 120
    training = Counter(namespace, job(pods, mode="NonIndexed"))
    *survivors, victim = training.await_training()
    with training.keeping(victim):
        namespace.kubectl("delete", "pod", victim, "--wait=false")
        end = training.await_exit(victim)
    assert end["message"] == "the hook has ended\n"
    # A trainer that is asked to stop must not count as one of the Job's completions.
    assert end["exitCode"] == PREEMPTED
    training.await_recovery(survivors)
    training.assert_never_restarted(survivors)
    training.finish(survivors[0])
    assert training.await_job() == "Complete"


def test_a_deployment_recovers_from_the_loss_of_its_leader(namespace):
    training = Counter(namespace, replicated("Deployment"))
    members = training.await_training()
    leader = training.status(members[0])["leader"]
    survivors = [pod for pod in members if pod != leader]
    training.force_delete(leader)
    training.await_recovery(survivors)
    assert training.status(survivors[0])["leader"] in training.pods()
    training.assert_never_restarted(survivors)
    training.finish(survivors[0])


def test_bare_pods_recover_when_another_is_made(namespace):
    training = Counter(namespace, *(bare_pod(f"pod-{index}") for index in range(WORKERS)))
    victim, *survivors = training.await_training()
    training.force_delete(victim)
    training.await_event(survivors[0], "ring_paused")
    namespace.create(bare_pod("replacement"))
    training.await_recovery(survivors)
    assert training.members() == ["replacement", *survivors]
    training.assert_never_restarted(survivors)
    training.finish(survivors[0])


@pytest.mark.parametrize("settings", [{}, {"job": "named"}], ids=["by owner", "by name"])
def test_a_job_made_again_under_its_name_starts_afresh(namespace, settings):
    manifest = job(template(**settings))
    old = Counter(namespace, manifest)
    old.await_training()
    old_ring = old.ring()
    namespace.kubectl("delete", "job", NAME)

    # The old pods are still about, so the new ones get a label of their own.
    manifest["spec"]["template"]["metadata"]["labels"]["app"] = "again"
    new = Counter(namespace, manifest, label="again")
    members = new.await_training()
    assert set(members) == set(new.pods())
    assert new.output().count("starts from 0\n") == WORKERS
    ring = new.ring()
    assert ring["metadata"]["uid"] != old_ring["metadata"]["uid"]
    assert ring["spec"]["secretName"] != old_ring["spec"]["secretName"]
    new.finish(members[0])
