"""A real API server and etcd on loopback, with no nodes, and an audit log of writes."""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.request

from launch import TOOLS, ports, watched
from support.harness import PATIENCE, ROOT, EventLog, poll_until

HOST, NAMESPACE = "127.0.0.1", "default"
WRITES = {
    "level": "Metadata",
    "users": ["sidecar"],
    "verbs": ["create", "update", "patch", "delete"],
}
POLICY = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}


class ApiServer:
    def __init__(self, event_log, directory):
        self.directory, self.port, self._token = directory, ports(), secrets.token_hex()
        self.account = directory / "account"
        self.env = {"KUBERNETES_SERVICE_HOST": HOST, "KUBERNETES_SERVICE_PORT": str(self.port)}
        self._write_credentials()
        self._tls = ssl.create_default_context(cafile=self.account / "ca.crt")
        self._start(event_log)
        self._wait_for("/readyz")
        self._wait_for(f"/api/v1/namespaces/{NAMESPACE}")
        definition = (ROOT / "helm/reknit/crds/rings.yaml").read_bytes()
        self._send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        self._wait_for("/apis/reknit.dev/v1alpha1/rings")

    def _write_credentials(self):
        self.account.mkdir()
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", self.directory / "key"]
        names = ["-subj", "/CN=api", "-addext", f"subjectAltName=IP:{HOST}"]
        request = ["openssl", "req", "-x509", *key, *names, "-out", self.account / "ca.crt"]
        subprocess.run(request, check=True, capture_output=True)
        token = secrets.token_hex()
        (self.account / "token").write_text(token)
        (self.account / "namespace").write_text(NAMESPACE)
        users = f"{self._token},admin,admin,system:masters\n{token},sidecar,sidecar\n"
        (self.directory / "tokens").write_text(users)
        (self.directory / "policy").write_text(json.dumps(POLICY | {"rules": [WRITES]}))

    def _start(self, event_log):
        here, store = self.directory, f"http://{HOST}:{self.port + 1}"
        urls = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
        urls += [f"--listen-peer-urls=http://{HOST}:{self.port + 2}"]
        event_log.spawn([TOOLS / "bin/etcd", f"--data-dir={here}/etcd", "--unsafe-no-fsync", *urls])
        flags = {
            "etcd-servers": store,
            "bind-address": HOST,
            "advertise-address": HOST,
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "service-cluster-ip-range": "192.0.2.0/24",
            "tls-cert-file": self.account / "ca.crt",
            "tls-private-key-file": here / "key",
            "token-auth-file": here / "tokens",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": here / "key",
            "service-account-signing-key-file": here / "key",
            "disable-admission-plugins": "ServiceAccount",  # no controller makes the accounts
            "audit-policy-file": here / "policy",
            "audit-log-path": here / "audit",
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        event_log.spawn([TOOLS / "bin/kube-apiserver", *words])

    def _send(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/yaml"}
        url = f"https://{HOST}:{self.port}{path}"
        request = urllib.request.Request(url, body, headers, method=method)
        with urllib.request.urlopen(request, timeout=PATIENCE, context=self._tls) as reply:
            return reply.read()

    def _wait_for(self, path):
        def answer():
            with contextlib.suppress(OSError):
                return self._send("GET", path)

        poll_until(answer, path)

    def _create(self, path, **fields):
        return json.loads(self._send("POST", path, json.dumps(fields).encode()))

    def create_ring(self, name, workers):
        path = f"/apis/reknit.dev/v1alpha1/namespaces/{NAMESPACE}/rings"
        kind = {"apiVersion": "reknit.dev/v1alpha1", "kind": "Ring"}
        self._create(path, **kind, metadata={"name": name}, spec={"workers": workers})

    def ring_status(self, name):
        path = f"/apis/reknit.dev/v1alpha1/namespaces/{NAMESPACE}/rings/{name}"
        return json.loads(self._send("GET", path)).get("status", {})

    def create_pod(self, name, ring):
        """Returns its UID. Nothing runs it."""
        pod = self._create(
            f"/api/v1/namespaces/{NAMESPACE}/pods",
            apiVersion="v1",
            kind="Pod",
            metadata={"name": name, "labels": {"reknit.dev/ring": ring}},
            spec={"containers": [{"name": "trainer", "image": "none"}]},
        )
        return pod["metadata"]["uid"]

    def delete_pod(self, name):
        self._send("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}")

    def writes(self):
        """That sidecars have asked for, refused ones and Events included."""
        return (self.directory / "audit").read_text().count("\n")


@contextlib.contextmanager
def api_server(directory):
    with watched(EventLog()) as event_log:
        yield ApiServer(event_log, directory)
