"""A limit on memory that the kernel enforces, as it does a container's."""

import re
import uuid

from cluster.harness import cgroups


class MemoryLimit:
    def __init__(self, limit):
        self._v1 = bool(cgroups.v1_controllers())
        (parent,) = (p for p in cgroups.parents() if not self._v1 or any(p.glob("memory.stat")))
        self._group = parent / f"reknit-test-{uuid.uuid4()}"
        cgroups.create(self._group)
        (self._group / ("memory.limit_in_bytes" if self._v1 else "memory.max")).write_text(
            str(limit)
        )
        swap = self._group / ("memory.swappiness" if self._v1 else "memory.swap.max")
        if swap.exists():
            swap.write_text("0")
        # A command that is put after this runs under the limit.
        self.wrapper = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self._group / "cgroup.procs"]

    def _figure(self, file, name):
        return int(re.search(rf"^{name} (\d+)", (self._group / file).read_text(), re.M)[1])

    def shared_bytes(self):
        return self._figure("memory.stat", "shmem")

    def kills(self):
        return self._figure("memory.oom_control" if self._v1 else "memory.events", "oom_kill")

    def remove(self):
        cgroups.remove(self._group)
