"""Hosts on a bridge, each a network namespace whose link is shaped."""

import contextlib
import os
import subprocess

from support.harness import EventLog, poll_until

BRIDGE = "switch"


def shell(script, wrapper=()):
    subprocess.run([*wrapper, "sh", "-ec", script], check=True)


class Host:
    device = "wire"

    def __init__(self, event_log, number, bits_a_second):
        pid = event_log.spawn(["unshare", "--net", "sleep", "infinity"]).pid
        network = f"/proc/{pid}/ns/net"
        poll_until(lambda: os.readlink(network) != os.readlink("/proc/self/ns/net"), "a namespace")
        self.address = f"192.0.2.{number + 1}"
        self.wrapper = ["nsenter", f"--net={network}"]
        shell(f"ip link add port{pid} up master {BRIDGE} type veth peer {self.device} netns {pid}")
        script = f"""
            ip link set lo up
            ip address add {self.address}/24 dev {self.device}
            ip link set {self.device} up
            tc qdisc add dev {self.device} root tbf rate {bits_a_second} burst 256kb latency 20ms
        """
        shell(script, self.wrapper)


@contextlib.contextmanager
def shaped_hosts(count, bits_a_second):
    shell(f"ip link add {BRIDGE} up type bridge")
    try:
        with contextlib.closing(EventLog()) as event_log:
            yield [Host(event_log, number, bits_a_second) for number in range(count)]
    finally:
        shell(f"ip link delete {BRIDGE}")
