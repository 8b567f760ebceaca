"""The life of a Helm release: its test, its upgrades and its removal."""

import pytest
from harness import cert_manager, certificates
from harness.cluster import OPERATOR, OPERATOR_NAMESPACE, RELEASE, Namespace
from harness.commands import wait_for
from test_admission import joined, pod, refusal
from workloads import Counter, replicated


def supply_certificate(system, directory, name):
    """Puts a new self-signed certificate in the Secret "supplied", and returns its file."""
    names = f"subjectAltName=DNS:{OPERATOR}.{OPERATOR_NAMESPACE}.svc"
    certificate, key = certificates.issue(directory / name, name, names)
    create = ("create", "secret", "tls", "supplied", f"--key={key}", f"--cert={certificate}")
    system.kubectl("apply", "-f", "-", stdin=system.kubectl(*create, "--dry-run=client", "-ojson"))
    return certificate


def await_operators(system):
    """Returns their names, once those of an earlier revision have gone."""
    wait_for("the old operators to go", lambda: len(system.list("pods")) == 2)
    return {each["metadata"]["name"] for each in system.list("pods")}


def await_reload(system, operators):
    # Any change to a pod makes its kubelet refresh the Secret now, and not within a minute.
    system.kubectl("annotate", "pods", "--all", "example.com/refresh=now")
    for name in operators:
        wait_for("the reload", lambda n=name: "certificate_reloaded" in system.logs(n, "operator"))


def test_helm_test_passes(cluster):
    assert "Succeeded" in cluster.test_reknit()


@pytest.mark.thorough
def test_a_job_outlives_upgrades_a_new_certificate_and_the_uninstall(lone_namespace, tmp_path):
    namespace, cluster = lone_namespace, lone_namespace.cluster
    system = Namespace(cluster, OPERATOR_NAMESPACE)
    training = Counter(namespace, replicated("StatefulSet"))
    members = training.await_training()

    def upgrade(*flags):
        cluster.upgrade_reknit("--wait", *flags)

    def await_admission():
        wait_for("the webhook", cluster.injects_a_sidecar)

    first = supply_certificate(system, tmp_path, "first")
    upgrade(
        *("--set=certificate.secretName=supplied", f"--set-file=certificate.caBundle={first}"),
        "--set=networkPolicy.enabled=true",
    )
    await_admission()
    assert system.get(f"networkpolicy/{OPERATOR}")
    operators = await_operators(system)

    second = supply_certificate(system, tmp_path, "second")
    await_reload(system, operators)
    # From here the API server trusts the second alone.
    upgrade(f"--set-file=certificate.caBundle={second}")
    await_admission()
    assert await_operators(system) == operators

    cluster.helm("uninstall", RELEASE, "--namespace", system.name, "--wait")
    wait_for("the operators to go", lambda: not system.list("pods"))
    training.await_step(training.step() + 10)
    assert not training.events(members[0], "ring_paused")
    training.assert_never_restarted(members)
    # To finish, the sidecars must still be allowed to write their Ring.
    training.finish(members[0])


@pytest.mark.thorough
def test_cert_manager_issues_and_renews_the_certificate(lone_namespace, tmp_path):
    namespace, cluster = lone_namespace, lone_namespace.cluster
    system = Namespace(cluster, OPERATOR_NAMESPACE)

    def check_that_both_webhooks_answer():
        wait_for("the webhook", cluster.injects_a_sidecar)
        assert "did you mean" in refusal(namespace, pod("a", {"enable": "true"}))

    cert_manager.define_kinds(cluster)
    cluster.upgrade_reknit("--set=certificate.certManager=true")
    cert_manager.issue(system, tmp_path)
    cert_manager.inject(cluster)
    system.kubectl("rollout", "status", f"deployment/{OPERATOR}")
    operators = await_operators(system)
    assert not system.get(f"secret/{OPERATOR}")
    check_that_both_webhooks_answer()

    cert_manager.issue(system, tmp_path)
    await_reload(system, operators)
    assert "x509" in refusal(namespace, pod("a", joined()))
    cert_manager.inject(cluster)
    check_that_both_webhooks_answer()

    # Helm must neither undo the injector's work nor conflict with it.
    cluster.upgrade_reknit("--wait")
    check_that_both_webhooks_answer()
    assert "Succeeded" in cluster.test_reknit()
    assert await_operators(system) == operators
