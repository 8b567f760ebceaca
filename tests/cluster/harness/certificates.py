"""Certificates for tests."""

from typing import NamedTuple

from .commands import run


class Pair(NamedTuple):
    certificate: str
    key: str


def issue(stem, name, *extensions, issuer=None, days=30):
    """Writes STEM.crt and STEM.key. With no issuer, the certificate signs itself."""
    pair = Pair(f"{stem}.crt", f"{stem}.key")
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-nodes", "-subj", f"/CN={name}", "-days", days, "-out", pair.certificate),
        *("-keyout", pair.key),
        *(("-CA", issuer.certificate, "-CAkey", issuer.key) if issuer else ()),
        *(word for extension in extensions for word in ("-addext", extension)),
    )
    return pair


def issue_to_client(stem, name, issuer):
    return issue(
        stem, name, "basicConstraints=CA:FALSE", "extendedKeyUsage=clientAuth", issuer=issuer
    )
