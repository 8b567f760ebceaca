"""What the chart renders. These tests use no cluster."""

import base64
import re
import shutil
import subprocess

import pytest
from harness.cluster import CHART
from harness.commands import PATH

CA = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
SUPPLIED = ("certificate.secretName=mine", f"certificate.caBundle={CA}")
CERT_MANAGER = ("certificate.certManager=true",)


def helm_template(*values):
    flags = [f"--set={value}" for value in values]
    command = [
        shutil.which("helm", path=PATH),
        "template",
        "reknit",
        CHART,
        "--namespace=system",
        *flags,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def render(*values):
    result = helm_template(*values)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_only_helms_own_certificate_differs_between_renderings():
    assert render() != render()
    assert render(*SUPPLIED) == render(*SUPPLIED)
    assert render(*CERT_MANAGER) == render(*CERT_MANAGER)


def test_a_supplied_certificate_is_mounted_and_trusted():
    text = render(*SUPPLIED)
    assert 'secretName: "mine"' in text
    bundle = base64.b64encode(CA.encode()).decode()
    assert text.count(f"caBundle: {bundle}\n") == text.count("clientConfig:") > 0
    assert "kind: Secret" not in text


def test_cert_manager_owns_the_secret_and_the_bundle():
    text = render(*CERT_MANAGER)
    assert text.count("inject-ca-from: system/reknit-operator\n") == 3
    assert text.count("reknit-operator-tls") == 2
    assert "dnsNames: [reknit-operator.system.svc]" in text
    assert "caBundle" not in text
    assert "kind: Secret" not in text


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (SUPPLIED[:1], "must be the CA in PEM"),
        (SUPPLIED[1:], "needs certificate.secretName"),
        (SUPPLIED + CERT_MANAGER, "excludes"),
        (("certificate.secretName=reknit-operator", SUPPLIED[1]), "the chart's own Secret"),
        (("webhook.clientName=kube-apiserver",), "webhook.clientCA must be the CA in PEM"),
        (("webhook.clientCA=ca.crt",), "webhook.clientCA must be the CA in PEM"),
        ((f"webhook.clientCA={CA}-----BEGIN PRIVATE KEY-----",), "holds a private key"),
    ],
)
def test_mistaken_certificate_values_are_refused(values, words):
    assert words in helm_template(*values).stderr


def test_the_network_policy_is_optional():
    assert "kind: NetworkPolicy" not in render()
    assert "kind: NetworkPolicy" in render("networkPolicy.enabled=true")


def test_the_hosts_network_needs_a_port_that_the_kubelet_leaves_free():
    assert "needs another webhook.port" in helm_template("hostNetwork=true").stderr
    text = render("hostNetwork=true", "webhook.port=9443")
    assert "hostNetwork: true" in text and "--port=9443" in text and "10250" not in text


def test_the_operator_gets_a_priority_class_unless_it_is_given_one():
    assert "kind: PriorityClass" in render()
    text = render("priorityClassName=mine")
    assert "kind: PriorityClass" not in text and 'priorityClassName: "mine"' in text


def test_pods_are_offered_to_the_webhook_before_a_meshs_injector_and_after_it():
    found = re.findall(r"kind: MutatingWebhookConfiguration\nmetadata:\n  name: (.*)", render())
    first, rest = sorted(found)
    assert first < "istio-sidecar-injector" < rest
