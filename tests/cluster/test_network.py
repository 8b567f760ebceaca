"""Who may reach Reknit's ports. The cluster enforces no NetworkPolicy, so policies are only given
to the API server, and compared with real pods."""

import json
import socket
import ssl
import time

import pytest
from harness import certificates
from harness.cluster import CHART, OPERATOR_NAMESPACE, RELEASE, Namespace
from harness.commands import ROOT, wait_for
from harness.local import API_SERVER_NAME, LocalCluster
from test_admission import DRY_RUN, joined, pod, refusal, sidecar
from workloads import Counter, bare_pod

EXAMPLE = ROOT / "docs/examples/network-policy.yaml"
DATA_PORT = (7471).to_bytes(2, "big")
TALKER = """
import sys, time, reknit
with reknit.init() as world:
    while True:
        world.broadcast_object(sys.argv[1] * 1000)
        time.sleep(0.1)
"""


def accept(namespace, text):
    return json.loads(namespace.kubectl("create", DRY_RUN, "-f-", "-ojson", stdin=text))["spec"]


def selected(namespace, policy):
    selector = policy["podSelector"]
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for expression in selector.get("matchExpressions", []):
        assert expression["operator"] == "Exists"
        terms.append(expression["key"])
    return namespace.select("pods", labelSelector=",".join(terms))


def test_the_example_policy_fits_a_jobs_pods(namespace):
    worker = namespace.create(pod("worker", joined()))
    namespace.create(pod("plain", {}))
    policy = accept(namespace, EXAMPLE.read_text())
    assert [each["metadata"]["name"] for each in selected(namespace, policy)] == ["worker"]
    assert policy["policyTypes"] == ["Ingress"]
    neighbours, scrapers = policy["ingress"]
    assert neighbours == {"from": [{"podSelector": {}}]}
    (metrics,) = sidecar(worker)["ports"]
    assert scrapers["ports"] == [
        {"port": metrics["containerPort"], "protocol": metrics["protocol"]}
    ]


def test_the_charts_policy_fits_the_operators_pods(cluster):
    system = Namespace(cluster, OPERATOR_NAMESPACE)
    sources = {"https": [{"ipBlock": {"cidr": "192.0.2.0/28"}}], "metrics": [{"podSelector": {}}]}
    values = {"enabled": True, "webhookFrom": sources["https"], "metricsFrom": sources["metrics"]}
    text = cluster.helm(
        *("template", RELEASE, CHART, "-n", system.name, "-s", "templates/network-policy.yaml"),
        f"--set-json=networkPolicy={json.dumps(values)}",
    )
    policy = accept(system, text)
    assert {rule["ports"][0]["port"]: rule["from"] for rule in policy["ingress"]} == sources
    ports = [each["spec"]["containers"][0]["ports"] for each in selected(system, policy)]
    assert [{port["name"] for port in each} for each in ports] == [sources.keys()] * 2


@pytest.mark.thorough
def test_the_webhook_can_insist_on_the_api_servers_certificate(lone_namespace, tmp_path):
    namespace, cluster = lone_namespace, lone_namespace.cluster
    system = Namespace(cluster, OPERATOR_NAMESPACE)

    def trust(authority):
        cluster.upgrade_reknit(
            f"--set-file=webhook.clientCA={authority.certificate}",
            f"--set=webhook.clientName={API_SERVER_NAME}",
            "--wait",
        )
        wait_for("the old operators to go", lambda: len(system.list("pods")) == 2)

    def send_review(client):
        tls = ssl.create_default_context()
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if client:
            tls.load_cert_chain(*client)
        request = {"uid": "1", "kind": {"kind": "Pod"}, "namespace": namespace.name}
        request |= {"operation": "CREATE", "object": pod("a", joined())}
        review = json.dumps({"kind": "AdmissionReview", "request": request})
        address = (system.list("pods")[0]["status"]["podIP"], 10250)
        return cluster.request(address, "/admit", review, tls)

    # `--wait` returns only once the kubelet's probes, which have no certificate, have passed.
    other = certificates.issue(tmp_path / "other", "another CA")
    trust(other)
    assert "does not trust the client certificate" in refusal(namespace, pod("a", joined()))
    authority = cluster.webhook_client_ca
    trust(authority)

    for client, words in [
        (None, "got none"),
        (certificates.issue_to_client(tmp_path / "a", API_SERVER_NAME, other), "does not trust"),
        (certificates.issue_to_client(tmp_path / "b", "a node", authority), "another common name"),
    ]:
        status, text = send_review(client)
        assert status == 403 and words in text
    status, text = send_review(
        certificates.issue_to_client(tmp_path / "c", API_SERVER_NAME, authority)
    )
    assert status == 200 and json.loads(text)["response"]["allowed"]
    assert not namespace.list("rings")

    assert "Succeeded" in cluster.test_reknit()
    # This one is the validating webhook's, whose failures the API server ignores.
    assert "did you mean" in refusal(namespace, pod("b", {"enable": "true"}))


@pytest.mark.thorough
@pytest.mark.parametrize(("settings", "readable"), [({}, False), ({"encrypt": "never"}, True)])
def test_a_capture_between_nodes_shows_no_payload(namespace, settings, readable):
    cluster = namespace.cluster
    if not isinstance(cluster, LocalCluster):
        pytest.skip("needs the nodes' network, which KUBECONFIG does not give")
    word = "confidential "
    for node in cluster.nodes:
        manifest = bare_pod(node, workers=2, nodeName=node)
        manifest["metadata"]["annotations"] |= {f"reknit.dev/{k}": v for k, v in settings.items()}
        manifest["spec"]["containers"][0]["command"] = ["python3", "-c", TALKER, word]
        namespace.create(manifest)
    ends = {
        socket.inet_aton(Counter(namespace).await_address(node)["status"]["podIP"])
        for node in cluster.nodes
    }

    captured, deadline = b"", time.monotonic() + 180
    with cluster.capture() as wire:
        while len(captured) < 1 << 20:
            assert time.monotonic() < deadline, "too little passed between the pods"
            packet = wire.recv(1 << 16)
            if {packet[12:16], packet[16:20]} == ends and DATA_PORT in (
                packet[20:22],
                packet[22:24],
            ):
                captured += packet
    print(f"{captured.count(word.encode())} times in {len(captured)} bytes")
    assert (word.encode() in captured) == readable
