"""A stand-in for cert-manager's self-signed Issuer and CA injector, which acts only when called."""

import json
from pathlib import Path

from . import certificates

KINDS = ("Issuer", "Certificate")
WEBHOOKS = "mutatingwebhookconfigurations,validatingwebhookconfigurations"


def define_kinds(cluster):
    for kind in KINDS:
        cluster.define_stand_in("cert-manager.io/v1", kind)


def issue(namespace, directory):
    """Writes each Certificate's Secret anew, as a renewal does too."""
    for wanted in namespace.list("certificates.cert-manager.io"):
        spec = wanted["spec"]
        assert spec["issuerRef"]["kind"] == "Issuer"
        assert namespace.get(f"issuer/{spec['issuerRef']['name']}")["spec"] == {"selfSigned": {}}
        pair = certificates.issue(
            directory / spec["secretName"],
            spec["commonName"],
            "subjectAltName=" + ",".join(f"DNS:{name}" for name in spec["dnsNames"]),
            f"basicConstraints=critical,CA:{str(spec.get('isCA', False)).upper()}",
            "keyUsage=critical,digitalSignature,keyEncipherment",
            days=int(spec["duration"].removesuffix("h")) // 24,
        )
        certificate, key = (Path(file).read_text() for file in pair)
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "kubernetes.io/tls",
            "metadata": {"name": spec["secretName"]},
            "stringData": {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate},
        }
        namespace.kubectl("apply", "-f", "-", stdin=json.dumps(secret))


def inject(cluster):
    """Gives each webhook that asks for it the CA of the Certificate that it names."""

    def get(*words):
        return json.loads(cluster.kubectl("get", *words, "-o", "json"))

    for webhooks in get(WEBHOOKS)["items"]:
        if source := webhooks["metadata"]["annotations"].get("cert-manager.io/inject-ca-from"):
            namespace, name = source.split("/")
            secret = get("-n", namespace, "certificates.cert-manager.io", name)["spec"][
                "secretName"
            ]
            authority = get("-n", namespace, "secret", secret)["data"]["ca.crt"]
            for webhook in webhooks["webhooks"]:
                webhook["clientConfig"]["caBundle"] = authority
            cluster.kubectl(
                "replace", "--field-manager=injector", "-f-", stdin=json.dumps(webhooks)
            )
