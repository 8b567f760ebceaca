"""Outages for a job that has a network namespace of its own, with nothing but loopback."""

import contextlib
import json
import os
import subprocess

from support.harness import poll_until

SEARCH = f"PATH={os.environ['PATH']}:/usr/sbin:/sbin"
OWN_NETWORK = [
    *("unshare", "--map-root-user", "--net", "env", SEARCH),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]

DIAL = "tcp flags & (syn | ack) == syn"
RESET = "reject with tcp reset"
# The last rule of each counts what shows that the outage has been felt.
OUTAGES = {
    "blackout": ["meta l4proto tcp counter drop"],
    "reset, dials dropped": [f"tcp flags & (syn | rst) == 0 {RESET}", f"{DIAL} counter drop"],
    "reset, dials refused": [f"tcp flags & (syn | rst) == 0 {RESET}", f"{DIAL} counter {RESET}"],
}


def nft(job, script):
    pid = job.process.pid
    assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
    enter = ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]
    command = [*enter, "env", SEARCH, "nft", "--json", script]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def packets_stopped(job):
    *_, last = json.loads(nft(job, "list table inet outage"))["nftables"]
    return sum(step["counter"]["packets"] for step in last["rule"]["expr"] if "counter" in step)


@contextlib.contextmanager
def outage(job, kind):
    """Enters its body once the outage has stopped a packet, and ends with it."""
    rules = "; ".join(OUTAGES[kind])
    chain = f"chain input {{ type filter hook input priority 0; {rules}; }}"
    nft(job, f"table inet outage {{ {chain}; }}")
    try:
        poll_until(lambda: packets_stopped(job), "the outage to be felt")
        yield
    finally:
        nft(job, "delete table inet outage")
