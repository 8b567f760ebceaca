"""How much more memory this process's container can take before something in it is killed."""

import contextlib
import functools
import re
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 60


def free_bytes() -> int:
    free = 1024 * _total(Path("/proc/meminfo"), "MemAvailable:")
    for group, limit_file, usage_file, cache in _groups():
        with contextlib.suppress(FileNotFoundError, ValueError):  # "max" is no limit
            if (limit := int((group / limit_file).read_text())) < _NO_LIMIT:
                used = int((group / usage_file).read_text()) - _total(group / "memory.stat", cache)
                free = min(free, limit - used)
    return free


def _total(file: Path, names: str) -> int:
    return sum(map(int, re.findall(rf"^{names} +(\d+)", file.read_text(), re.MULTILINE)))


@functools.cache
def _groups() -> list[tuple[Path, str, str, str]]:
    """Its cgroup and those above it, of either version. A container may see only some of them."""
    groups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, names = _ROOT, ("memory.max", "memory.current", "(?:in)?active_file")
        elif "memory" in controllers.split(","):
            root = _ROOT / controllers
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file")
        else:
            continue
        own = Path(name.lstrip("/"))
        groups += [(root / each, *names) for each in (own, *own.parents)]
    return [group for group in groups if (group[0] / group[1]).exists()]
