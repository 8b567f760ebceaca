"""A sidecar's log."""

import contextlib
import os

from support.controls import wait_at
from support.harness import poll_until


def fill(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(descriptor, b"\n")
    os.close(descriptor)


def test_a_sidecar_whose_log_is_not_read_takes_part_in_a_recovery(event_log, make_pods, tmp_path):
    log = tmp_path / "log"
    os.mkfifo(log)
    unread = os.open(log, os.O_RDWR | os.O_NONBLOCK)
    pods = make_pods(2, large=1001)
    before = [pods.controls.gate(index, "step-4") for index in range(2)]
    after = [pods.controls.gate(index, "step-7") for index in range(2)]
    pods.start(0, wrapper=["sh", "-c", 'exec "$@" 2>"$0"', log])
    victim = pods.start(1)
    wait_at(before)

    fill(log)
    victim.kill()
    pods.start(1)
    for gate in before:
        gate.open()
    wait_at(after)

    seen = bytearray()

    def has_come():
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(unread, 1 << 20))
        return b'"ring_resumed"' in seen

    poll_until(has_come, "the lines that had to wait")
    os.close(unread)
