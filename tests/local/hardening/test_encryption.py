"""What somebody on the path between two sidecars can see and do."""

import struct

import pytest
from support.relay import Relay

WORDS = 128  # in trainer.c's local checkpoint, each one more than the last


@pytest.fixture
def relay():
    with Relay() as one:
        yield one


def has_checkpoint(capture):
    """Whether it has a run of 64-bit words that count up, at any alignment."""
    for start in range(8):
        count = (len(capture) - start) // 8
        words = struct.unpack_from(f"<{count}Q", capture, start) if count > 0 else ()
        for at in range(0, count - WORDS // 2, WORDS // 4):
            if words[at + WORDS // 4] - words[at] == WORDS // 4:
                return True
    return False


@pytest.mark.parametrize(("encrypt", "readable"), [("always", False), ("never", True)])
def test_a_capture_shows_no_checkpoint(training, relay, encrypt, readable):
    run = training(2, large=1001)
    run.start(encrypt=encrypt, wrapper=relay.wrapper)
    run.finish()
    assert sum(map(len, relay.captures)) > 8 * 4 * 1001, "the job went round the relay"
    assert any(map(has_checkpoint, relay.captures)) == readable


def test_an_altered_byte_is_refused_and_the_job_ends_with_the_same_bits(training, relay):
    run = training(3)
    job = run.start_held_at("step-4", encrypt="always", wrapper=relay.wrapper)
    relay.alter_a_byte()
    run.release()
    job.wait_for("data_link_altered")
    run.finish()


@pytest.mark.parametrize("lost", ["worker", "trainer"])
def test_a_job_that_encrypts_recovers(training, lost):
    run = training(3)
    run.start_held_at("transfer-4", encrypt="always")
    run.kill(1, lost)
    run.finish(restarted=[1])
