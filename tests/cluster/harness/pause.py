"""The sandbox image that every pod needs, made here because the cluster can pull nothing."""

import hashlib
import io
import json
import platform
import tarfile
from pathlib import Path

from .commands import run

IMAGE = "localhost/reknit-pause:1"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def _tar(files):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return output.getvalue()


def build(directory):
    """Returns the path of an archive in the format of `docker save`."""
    program = directory / "pause"
    run("cc", "-static", "-Os", Path(__file__).with_suffix(".c"), "-o", program)
    layer = _tar({"pause": program.read_bytes()})
    config = {
        "os": "linux",
        "architecture": ARCHITECTURES[platform.machine()],
        "config": {"Entrypoint": ["/pause"], "User": "65535"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    archive = directory / "pause.tar"
    archive.write_bytes(_tar(files))
    return archive
