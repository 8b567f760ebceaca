"""Clients that are not of the job, on the ports of its sidecars."""

import hmac
import json
import struct

import pytest
from support import procfs
from support.harness import REKNIT, poll_until
from support.outsiders import UPGRADE, VAST_HELLO, Crowd, answer_to, cap_memory, dial, secure


def address(slot, port):
    return slot["host"], slot[port]


def hello(credentials, epoch, sender, receiver):
    """A data link's, right in all but perhaps the key: the roster is no secret."""
    said = b"RKNT" + struct.pack("<HHIIQ16x", 2, 0, sender["slot"], receiver["slot"], epoch)
    known = struct.pack("<QQ", *(int(end["incarnation"], 16) for end in (sender, receiver)))
    return said + hmac.digest((credentials / "link.key").read_bytes(), said + known, "sha256")


def server_name(credentials):
    """What the job's sidecars ask each other for, in the clear."""
    return hmac.digest((credentials / "link.key").read_bytes(), b"server name", "sha256")[:16].hex()


def test_no_port_answers_without_the_jobs_credentials(training, credentials):
    foreign = credentials
    run = training(2)
    job = run.start_held_at("step-4")
    own, roster = job.directory / "credentials", job.roster()
    for slot, peer in zip(roster["slots"], reversed(roster["slots"]), strict=True):
        control, data = address(slot, "controlPort"), address(slot, "dataPort")
        assert answer_to(secure(dial(control), own), UPGRADE).startswith(b"HTTP/1.1 101")
        for shown in (None, foreign):
            assert answer_to(secure(dial(control), shown), UPGRADE) == b""
        assert b"HTTP" not in answer_to(dial(control), UPGRADE)
        assert answer_to(dial(data), UPGRADE) == b""
        assert answer_to(dial(data), hello(foreign, roster["epoch"], peer, slot)) == b""
    assert job.roster()["epoch"] == roster["epoch"]
    run.finish()
    assert not job.events("ring_paused")


@pytest.mark.parametrize("named", [False, True], ids=["unnamed", "with the job's server name"])
def test_handshakes_take_little_memory_even_in_the_largest_job(
    event_log, credentials, tmp_path, named
):
    (tmp_path / "roster").mkdir()
    flags = ["--workers", 1024, "--memory", "64Mi", "--credentials", credentials]
    flags += ["--roster-dir", tmp_path / "roster"]
    env = {"REKNIT_DIR": str(tmp_path), "REKNIT_POD_IP": "127.0.0.1"}
    env |= {"REKNIT_POD_NAME": "worker-0", "REKNIT_POD_UID": "0", "REKNIT_NODE_NAME": "node"}
    sidecar = event_log.spawn([REKNIT, "sidecar", *flags], env)
    roster = tmp_path / "roster" / "roster.json"
    poll_until(roster.exists, "the roster")
    control = address(json.loads(roster.read_text())["leader"], "controlPort")
    # What the least `memory` leaves beside the journal. The sidecar may still be starting.
    cap_memory(sidecar.pid, 32 << 20)
    name = server_name(credentials) if named else None
    with Crowd([control], [VAST_HELLO + (name or "").encode()] * 1000) as crowd:
        member = secure(dial(control), credentials, name)
        assert answer_to(member, UPGRADE).startswith(b"HTTP/1.1 101")
        assert named or crowd.come_back() > 900
    assert sidecar.poll() is None


def test_other_users_cannot_reach_the_sockets_of_a_local_job(start_job):
    """Whoever can open a sidecar's socket may give it notice, so its directory is the guard."""
    job = start_job(1, ["sleep", "600"])
    job.wait_for("worker_started")
    modes = [folder.stat().st_mode for folder in (job.directory, job.directory / "worker-0")]
    assert any(mode & 0o077 == 0 for mode in modes)


def test_a_replacement_gets_in_through_a_crowd_and_no_sidecar_runs_out_of_memory(training):
    run = training(2)
    job = run.start_held_at("step-4")
    survivor = job.leader()
    sidecar = job.group(survivor)
    (slot,) = (s for s in job.roster()["slots"] if s["pod"] == f"worker-{survivor}")
    control, data = address(slot, "controlPort"), address(slot, "dataPort")

    def held(port):
        mine = (one for one in procfs.connections(sidecar) if int(one.local[-4:], 16) == port)
        return sum(one.remote.startswith("0200007F") for one in mine)  # from outsiders.ELSEWHERE

    cap_memory(sidecar, 32 << 20)  # what the least `memory` leaves beside the journal
    with Crowd([control, data], [b"", VAST_HELLO] * 300) as crowd:
        # Callers are accepted in order, so this answer comes after the whole crowd.
        # TLS alone would not do: those that it displaces are closed only in the loop's next turn.
        answer = answer_to(secure(dial(control), job.directory / "credentials"), UPGRADE)
        assert answer.startswith(b"HTTP/1.1 101")
        assert 0 < held(control[1]) <= 32
        assert held(data[1]) <= 64 + 1  # one may be just coming in
        assert crowd.come_back() > 400
        job.kill_workers(1 - survivor)
        run.release(but=run.gate(survivor, "finalize"))  # the job must outlast the crowd

        def resumed():
            crowd.come_back()
            return job.events("peer_admitted") and job.events("trainer_loaded", step=3)

        poll_until(resumed, "the replacement")
    run.finish(restarted=[1 - survivor])
    assert job.lives(survivor) == 1
