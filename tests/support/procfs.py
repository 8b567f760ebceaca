"""What the kernel says about processes and their TCP connections."""

import contextlib
import os
import re
import signal
import socket
import struct
import time
from pathlib import Path
from typing import NamedTuple

from support.harness import poll_until

ESTABLISHED, LISTENING = "01", "0A"


class Connection(NamedTuple):
    local: str
    remote: str
    unsent: int
    unread: int


def connections(pid, wanted=ESTABLISHED):
    """The IPv4 sockets of a process that are in one state."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    found = {}  # by inode, as the table repeats rows if it grows while it is read
    for row in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]:
        _, local, remote, state, queues, *_, inode = row.split()[:10]
        if state == wanted and f"socket:[{inode}]" in held:
            found[inode] = Connection(local, remote, *(int(n, 16) for n in queues.split(":")))
    return list(found.values())


def listening(pid):
    """Pairs of host and port."""
    pairs = [one.local.split(":") for one in connections(pid, LISTENING)]
    return [(socket.inet_ntoa(struct.pack("I", int(h, 16))), int(p, 16)) for h, p in pairs]


def in_flight(sender, receiver):
    """Bytes that one process has sent and the other has not read."""
    incoming = {(one.remote, one.local): one.unread for one in connections(receiver)}
    return sum(
        one.unsent + incoming[one.local, one.remote]
        for one in connections(sender)
        if (one.local, one.remote) in incoming
    )


def stat(pid):
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def status(pid):
    return Path(f"/proc/{pid}/status").read_text()


def is_alive(pid):
    try:
        return stat(pid)[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def parent(pid):
    return int(stat(pid)[1])


def cpu_seconds(pid):
    return sum(map(int, stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def private_kib(pid):
    return sum(map(int, re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", status(pid))))


def footprint(pid):
    """Resident KiB, descriptors and mappings."""
    resident = int(stat(pid)[21]) * os.sysconf("SC_PAGESIZE") // 1024
    mappings = Path(f"/proc/{pid}/maps").read_text().count("\n")
    return resident, len(os.listdir(f"/proc/{pid}/fd")), mappings


def stop(pid):
    os.kill(pid, signal.SIGSTOP)

    def has_stopped():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return all(stat(thread)[0] == "T" for thread in os.listdir(f"/proc/{pid}/task"))

    poll_until(has_stopped, f"process {pid} to stop")


def children(pid):
    """Oldest first."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if parent(entry.name) == pid:
                found.append((int(stat(entry.name)[19]), int(entry.name)))
    return [child for _, child in sorted(found)]


def template_of(trainer):
    """Waits until the trainer has one template, and that sleeps."""

    def find():
        # Only root may read the variables of a process that has just ended.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            rank = _local_rank(trainer)
            others = [pid for pid in children(parent(trainer)) if pid != trainer]
            found = [pid for pid in others if _local_rank(pid) == rank and _is_template(pid)]
            return len(found) == 1 and stat(found[0])[0] == "S" and found[0]

    return poll_until(find, "a template")


def _local_rank(pid):
    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return [each for each in variables if each.startswith(b"LOCAL_RANK=")]


def _is_template(pid):
    return Path(f"/proc/{pid}/comm").read_text() == "reknit-template\n"


def await_lazy_imports(trainer):
    """Until the template has had time for those of a trainer that now trains, and sleeps again."""
    from reknit._launch.lazy_imports import DELAY

    template, due = template_of(trainer), time.monotonic() + DELAY + 1
    idle_since = [due]

    def has_slept():
        if stat(template)[0] != "S":
            idle_since.append(time.monotonic())
        return time.monotonic() > max(idle_since) + 1

    poll_until(has_slept, "the template to sleep")
