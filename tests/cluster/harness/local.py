"""A real two-node cluster on this machine, with no route out. All of its state is in one
directory, so that any process can attach to it, and several can run side by side."""

import contextlib
import http.client
import json
import os
import platform
import secrets
import shutil
import socket
from pathlib import Path

from . import certificates, cgroups, pause, proxy, store
from .cluster import ARCHIVES, OPERATOR, OPERATOR_NAMESPACE, Cluster
from .commands import CommandError, run, wait_for
from .node import BRIDGE, GATEWAY, Node
from .service import Service

SERVICE_NETWORK = "10.202.0.0/24"
API_SERVICE_ADDRESS = "10.202.0.1"
ETCD = "http://127.0.0.1:2379"
API_SERVER_NAME = "kube-apiserver"  # in the certificate that it shows to webhooks
ETH_P_ALL = 3
MARKER = "reknit-cluster"


def obstacle():
    """Why this kernel or processor cannot host a cluster, or None. For root to call."""
    if platform.machine() not in pause.ARCHITECTURES:
        return f"there are no Kubernetes builds for {platform.machine()}"
    script = "ip link add one type veth peer name two && ip link add three type bridge"
    try:
        namespaces = ("--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid")
        run("unshare", *namespaces, "--fork", "--mount-proc", "sh", "-c", script)
    except CommandError as error:
        return f"the kernel refuses namespaces, veth pairs or bridges ({error.stderr.strip()})"
    return cgroups.obstacle()


class LocalCluster(Cluster):
    def __init__(self, directory):
        self.directory = Path(directory).resolve()
        self.images = self.directory / "images"
        self._proxy_socket = self.directory / "api.sock"
        self.kubeconfig = self.directory / "kubeconfig"
        stem = self.directory / "webhook-client-ca"
        self.webhook_client_ca = certificates.Pair(f"{stem}.crt", f"{stem}.key")
        self._switch = Service(self.directory, "switch")
        self._etcd = Service(self.directory, "etcd")
        self._api_server = Service(self.directory, "kube-apiserver")
        self._controllers = Service(self.directory, "kube-controller-manager")
        self._scheduler = Service(self.directory, "kube-scheduler")
        self._proxy = Service(self.directory, "kubectl")
        nodes = [Node(self.directory, number, self._switch) for number in (1, 2)]
        self.nodes = {node.name: node for node in nodes}

    def command(self, *words):
        settings = (f"KUBECONFIG={self.kubeconfig}", f"KUBECACHEDIR={self.directory}/cache")
        return [*self._switch.in_network(), "env", *settings, "NO_PROXY=*", *words]

    def fetch(self, path):
        return proxy.fetch(self._proxy_socket, path)

    def request(self, address, path, body=None, tls=None):
        """HTTP from the control plane's network. Returns the status and the text."""
        with contextlib.closing(http.client.HTTPConnection(*address)) as connection:
            connection.sock = self._switch.open_socket()
            connection.sock.settimeout(60)
            connection.sock.connect(address)
            if tls:
                connection.sock = tls.wrap_socket(connection.sock)
            connection.request("POST" if body else "GET", path, body)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def capture(self):
        """A socket that receives each packet on node1's cable, from its IP header on."""
        wire = self._switch.open_socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        wire.bind(("node1", ETH_P_ALL))
        wire.settimeout(60)
        return wire

    def load_image(self, archive):
        for node in self.nodes.values():
            node.load_image(archive)

    def up(self, images=None):
        """`images` is the store of another cluster, which saves unpacking them again."""
        self.directory.mkdir(mode=0o700)
        (self.directory / MARKER).touch()
        self._write_credentials()
        self._write_admission_configuration()
        self._start_network()
        self._start(self._etcd, "--data-dir=etcd", "--unsafe-no-fsync")
        self.start_api_server()
        client = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._start(self._scheduler, *client)
        self._start(
            self._controllers,
            *client,
            "--root-ca-file=api.crt",
            "--service-account-private-key-file=accounts.key",
            "--flex-volume-plugin-dir=volume-plugins",
        )
        self._start(self._proxy, "proxy", client[0], f"--unix-socket={self._proxy_socket}")
        if not images:
            store.fill(self.images, [pause.build(self.directory), *ARCHIVES])
        for node in self.nodes.values():
            node.boot(images or self.images)
        ready = ("wait", "--for=condition=Ready", *(f"node/{name}" for name in self.nodes))
        wait_for("the nodes", lambda: self.kubectl(*ready), timeout=60)
        wait_for("the controllers", lambda: self.kubectl("get", "serviceaccount/default"))
        wait_for("the proxy", lambda: self.fetch("/readyz"))

    def down(self):
        """Safe at any stage of up(), and to repeat."""
        if not (self.directory / MARKER).exists():
            return
        for node in self.nodes.values():
            node.destroy()
        for service in (self._scheduler, self._controllers, self._api_server, self._etcd):
            service.kill()
        self._proxy.kill()
        Service(self.directory, "prometheus").kill()  # if its test was killed
        self._switch.kill()
        shutil.rmtree(self.directory)

    def start_api_server(self):
        self._start(
            self._api_server,
            f"--etcd-servers={ETCD}",
            f"--advertise-address={GATEWAY}",
            f"--service-cluster-ip-range={SERVICE_NETWORK}",
            "--tls-cert-file=api.crt",
            "--tls-private-key-file=api.key",
            "--token-auth-file=tokens.csv",
            "--admission-control-config-file=admission.json",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            # The API server has no kube-proxy and no DNS, so it calls pods and nodes by address.
            "--enable-aggregator-routing",
            "--kubelet-preferred-address-types=InternalIP",
        )
        wait_for("the API server", lambda: self.kubectl("get", "--raw=/readyz"), timeout=120)

    def stop_api_server(self):
        self._api_server.kill()

    def log_tails(self):
        logs = sorted([*self.directory.glob("*.log"), *self.directory.glob("node?/*.log")])
        return run("tail", "--lines=10", *logs, os.devnull, check=False)

    def _start(self, service, *flags):
        service.start(*self._switch.in_network(), service.name, *flags)

    def _start_network(self):
        self._switch.start("unshare", "--net", "sleep", "infinity")
        self._switch.await_own_network()
        script = f"""
            ip link set lo up
            ip link add {BRIDGE} up type bridge
            ip address add {GATEWAY}/24 dev {BRIDGE}
            echo 1 >/proc/sys/net/ipv4/ip_forward
        """
        run(*self._switch.in_network(), "sh", "-ec", script)

    def _write_credentials(self):
        key, certificate = self.directory / "api.key", self.directory / "api.crt"
        for path in (key, self.directory / "accounts.key"):
            run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", path)
        run(
            *("openssl", "req", "-x509", "-key", key, "-out", certificate, "-subj", "/CN=api"),
            *("-addext", f"subjectAltName=IP:{GATEWAY},IP:{API_SERVICE_ADDRESS}"),
        )
        token = secrets.token_hex()
        (self.directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://{GATEWAY}:6443", "certificate-authority": str(certificate)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
            "current-context": "local",
        }
        self.kubeconfig.touch(mode=0o600)
        self.kubeconfig.write_text(json.dumps(kubeconfig))

    def _write_admission_configuration(self):
        """Gives the API server a certificate, for a webhook that asks for one."""
        authority = certificates.issue(self.directory / "webhook-client-ca", "webhook clients")
        pair = certificates.issue_to_client(
            self.directory / "webhook-client", API_SERVER_NAME, authority
        )
        user = {"client-certificate": pair.certificate, "client-key": pair.key}
        users = [{"name": f"{OPERATOR}.{OPERATOR_NAMESPACE}.svc", "user": user}]
        kubeconfig = self.directory / "webhook-kubeconfig"
        kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "users": users}))
        version = {"apiVersion": "apiserver.config.k8s.io/v1"}
        setting = {
            **version,
            "kind": "WebhookAdmissionConfiguration",
            "kubeConfigFile": str(kubeconfig),
        }
        plugins = [
            {"name": f"{kind}AdmissionWebhook", "configuration": setting}
            for kind in ("Mutating", "Validating")
        ]
        admission = {**version, "kind": "AdmissionConfiguration", "plugins": plugins}
        (self.directory / "admission.json").write_text(json.dumps(admission))
