import ctypes
import zlib
from types import SimpleNamespace

import pytest
from reknit._launch import reports
from reknit.torch.state.variables import fingerprints
from support.restarted_loop import JobFailed


@pytest.fixture(autouse=True)
def hashed(monkeypatch):
    """Stands for the sidecar's library, and has the size of each region that is hashed."""
    sizes = []

    def digests(regions):
        sizes.extend(each.size for each in regions)
        return {r.name: zlib.crc32(ctypes.string_at(r.address, r.size)) for r in regions}

    def fail_job(reason):
        raise JobFailed(reason)

    world = SimpleNamespace(_lending=SimpleNamespace(digests=digests))
    monkeypatch.setattr(fingerprints, "current_world", lambda: world)
    monkeypatch.setattr(reports, "fail_job", fail_job)
    return sizes
