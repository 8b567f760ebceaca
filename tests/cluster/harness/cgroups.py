"""A node's control groups: one in each hierarchy under cgroup v1, and a single one under v2."""

import contextlib
import os
from pathlib import Path

from .commands import wait_for

MOUNT = Path("/sys/fs/cgroup")
NEEDED = {"cpu", "memory", "pids"}


def _is_unified():
    return (MOUNT / "cgroup.controllers").exists()


def _v1_hierarchies():
    """Maps each mounted hierarchy's controllers to this process's group in it."""
    groups = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        mount = MOUNT / controllers.removeprefix("name=")
        if controllers and mount.is_dir():
            # In a container, the mount may show our own group as its root.
            own = mount / path.lstrip("/")
            groups[controllers] = own if own.is_dir() else mount
    return groups


def parents():
    """Where a node's groups go. Under v2 a group with processes, like ours, can pass no
    controllers down, so they go in the root."""
    return [MOUNT] if _is_unified() else list(_v1_hierarchies().values())


def v1_controllers():
    return [] if _is_unified() else list(_v1_hierarchies())


def obstacle():
    """Why nodes cannot have control groups here, or None."""
    if _is_unified():
        offered = (MOUNT / "cgroup.subtree_control").read_text().split()
    else:
        offered = ",".join(_v1_hierarchies()).split(",")
    if missing := NEEDED - set(offered):
        return f"the kernel does not offer the cgroup controllers {', '.join(sorted(missing))}"
    if not all(os.access(parent, os.W_OK) for parent in parents()):
        return f"{MOUNT} is read-only"
    return None


def create(group):
    group.mkdir(exist_ok=True)
    if not _is_unified() and (group / "cpuset.cpus").exists():
        # A new v1 cpuset is empty, and takes no process until it is filled.
        for name in ("cpuset.cpus", "cpuset.mems"):
            (group / name).write_text((group.parent / name).read_text())


def remove(group):
    """Returns once the group's last process has ended."""

    def is_removed():
        for directory, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(directory)
        return not group.exists()

    wait_for(f"{group} to empty", is_removed, interval=0.1)
