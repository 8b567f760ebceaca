"""The operator's server at its limits, with half of the memory that the chart gives it."""

import contextlib
import http.client
import json
import ssl

import pytest
from support.harness import BUILD
from support.outsiders import ELSEWHERE, VAST_HELLO, Crowd, cap_memory, dial, secure

MIB = 1 << 20


@pytest.fixture
def address(event_log, credentials):
    server = event_log.spawn([BUILD / "tests" / "webhook", credentials])
    port = event_log.wait_for("listening")["port"]
    cap_memory(server.pid, 256 * MIB)
    yield "127.0.0.1", port
    assert server.poll() is None


def pod(**spec):
    annotations = {"reknit.dev/enabled": "1", "reknit.dev/job": "j", "reknit.dev/workers": "4"}
    return {"metadata": {"annotations": annotations}, "spec": {"containers": [{}], **spec}}


def review(kind, new, old=None):
    request = {"uid": "r", "kind": {"kind": kind}, "object": new, "oldObject": old}
    return json.dumps({"kind": "AdmissionReview", "request": request}).encode()


def head(length):
    return b"POST /admit HTTP/1.1\r\nHost: operator\r\nContent-Length: %d\r\n\r\n" % length


def post(connection, body, length=None):
    with connection:
        connection.sendall(head(length or len(body)) + body)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, response.read().decode()


def check_admitted(connection, body):
    status, text = post(connection, body)
    assert status == 200 and json.loads(text)["response"]["allowed"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


def test_too_large_a_job_is_refused_at_admission(address):
    for workers, processes, complaint in [
        (1025, 1, "from 1 to 1024"),
        (10**30, 1, "from 1 to 1024"),
        (2, 65, "from 1 to 64"),
        (1024, 9, "at most 8192 ranks"),
    ]:
        vast = pod(containers=[{"name": "trainer", "command": ["train"]}])
        sizes = {"reknit.dev/workers": str(workers), "reknit.dev/processes": str(processes)}
        vast["metadata"]["annotations"] |= sizes
        verdict = json.loads(post(secure(dial(address)), review("Pod", vast))[1])["response"]
        assert not verdict["allowed"] and complaint in verdict["status"]["message"]


def test_too_large_a_body_is_refused_before_it_is_sent(address):
    for length in (8 * MIB + 1, 1024 * MIB):
        status, text = post(secure(dial(address)), b"", length)
        assert status == 413 and "over 8 MiB" in text


def test_json_beyond_a_limit_is_refused_by_name(address):
    for excess, complaint in [
        (nested(70), "over 64 deep"),
        ([[0] * 4000] * 500, "over 100000 values"),
        (dict.fromkeys(map(str, range(50_000)), 0), "over 4096 members"),
    ]:
        status, text = post(secure(dial(address)), review("Pod", pod(extra=excess)))
        assert status == 413 and complaint in text


def test_the_worst_json_within_the_limits_is_answered(address):
    job = {"spec": {"template": pod(extra=nested(55))}}
    check_admitted(secure(dial(address)), review("Job", job, job))
    # The declared sidecar moves out, so the patch compares each container with the next.
    key = "k" * MIB
    containers = [{"name": "reknit", key: [0] * 40_000}, {"name": "t", key: [1] * 40_000}]
    check_admitted(secure(dial(address)), review("Pod", pod(containers=containers)))
    repeats = b'{"k":"' + b"x" * MIB + b'"' + b',"k":0' * 4000 + b"}"
    check_admitted(secure(dial(address)), review("Pod", pod(extra="?")).replace(b'"?"', repeats))


def test_a_crowd_neither_keeps_out_nor_pushes_out_the_api_server(address):
    early = secure(dial(address))
    with Crowd([address], [b"", VAST_HELLO] * 600) as crowd:
        check_admitted(secure(dial(address)), review("Pod", pod()))
        check_admitted(early, review("Pod", pod()))
        assert crowd.come_back() > 200


def test_bodies_that_never_end_do_not_fill_memory(address):
    with contextlib.ExitStack() as held:
        for _ in range(40):
            connection = held.enter_context(secure(dial(address, ELSEWHERE)))
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                connection.sendall(head(8 * MIB) + bytes(8 * MIB - 1))
        check_admitted(secure(dial(address)), review("Pod", pod(extra="x" * 3 * MIB)))
