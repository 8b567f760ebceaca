"""docs/internals/limits.md and the permissions of docs/security.md, against the code."""

import re
import resource
import socket

import pytest
from support.harness import PATIENCE, ROOT, reknit
from support.manual import rows
from support.outsiders import UPGRADE, answer_to, cap_memory, dial, secure


def read(path):
    return (ROOT / path).read_text()


def grants(rules, name):
    """`name` is the pattern of a resource or verb."""
    return {
        (resource, verb)
        for resources, verbs in rules
        for resource in re.findall(name, resources)
        for verb in re.findall(name, verbs)
    }


def documented(heading):
    return grants((row[:2] for row in rows("security.md", heading)), "`(.+?)`")


def test_the_operators_permissions_are_those_on_the_page():
    role = read("helm/reknit/templates/rbac.yaml").split("kind: ClusterRoleBinding")[0]
    rules = re.findall(r"resources: \[(.*)\]\s+verbs: \[(.*)\]", role)
    assert len(rules) == role.count("verbs:")
    assert grants(rules, r"[^, ]+") == documented("Permissions of the operator")


def test_a_jobs_permissions_are_those_on_the_page():
    source = read("operator-hooks/controller/dependents.c")
    rules = re.findall(r'allow\(role, ".*?",\s+(".*?"),\s+RK_TEXTS\((.*?)\)', source)
    assert len(rules) == source.count("allow(role")
    assert grants(rules, '"(.+?)"') == documented("Permissions of a job")


def test_the_limits_are_those_on_the_page():
    page = dict(re.findall(r"^\| (.+?) \| (.+?) \|", read("docs/internals/limits.md"), re.M))
    for what, path, name in [
        ("Workers", "sidecar/base/signature.h", "RK_MAX_WORKERS"),
        ("Processes in a worker", "sidecar/base/signature.h", "RK_MAX_PROCESSES"),
        ("Ranks", "sidecar/base/signature.h", "RK_MAX_RANKS"),
        ("A trainer's calls in flight", "sidecar/shm/queue.h", "RK_QUEUE_SLOTS"),
        ("A control message", "sidecar/net/control/control.h", "RK_MAX_CONTROL_MESSAGE"),
        (
            "Handshakes on the control port",
            "sidecar/net/control/control.h",
            "RK_MAX_HANDSHAKES",
        ),
        (
            "Unfinished hellos on the data port",
            "sidecar/net/data/pending_accepts.h",
            "RK_MAX_PENDING_ACCEPTS",
        ),
        (
            "Connections to the sidecar's socket",
            "sidecar/engine/socket_server.h",
            "RK_OTHER_CLIENTS",
        ),
        ("Connections to the webhook", "operator-hooks/webhook/server.c", "MAX_CALLERS"),
        ("An admission request", "operator-hooks/webhook/server.h", "RK_MAX_REVIEW_SIZE"),
        ("Its nesting", "operator-hooks/webhook/server.h", "depth"),
        ("Its values", "operator-hooks/webhook/server.h", "values"),
        ("Members of one of its objects", "operator-hooks/webhook/server.h", "members"),
        ("A reply of a metadata service", "sidecar/notices/metadata.h", "RK_METADATA_MAX_REPLY"),
        ("A checkpoint's manifest", "sidecar/disk/manifest.c", "MAX_MANIFEST_SIZE"),
    ]:
        number, unit = re.search(rf"\b{name} = (\d+)([ <*\d]*)", read(path)).groups()
        units = {"": "", "<< 10": " KiB", "<< 20": " MiB", "* 1024 * 1024": " MiB"}
        assert re.match(rf"{number}{units[unit.strip()]}($|,| \+)", page[what]), what


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-n", 1025], "from 1 to 1024"),
        (["-n", 10**30], "from 1 to 1024"),
        (["-n", 2, "--processes", 65], "from 1 to 64"),
        (["-n", 1024, "--processes", 9], "at most 8192 ranks"),
    ],
)
def test_too_large_a_job_is_refused_in_little_memory(flags, complaint):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (16 << 20, 16 << 20))

    refusal = reknit("run", *flags, "--", "true", preexec_fn=cap)
    assert refusal.returncode == 2 and complaint in refusal.stderr


def test_a_sidecar_with_little_memory_outlives_excess_on_its_link_and_its_socket(training):
    run = training(1)
    job = run.start_held_at("step-4")
    cap_memory(job.group(0), 16 << 20)

    (slot,) = job.roster()["slots"]
    link = secure(dial((slot["host"], slot["controlPort"])), job.directory / "credentials")
    link.sendall(UPGRADE)
    assert link.recv(4096).startswith(b"HTTP/1.1 101")
    gigabyte = b"\x82\xff" + (1 << 30).to_bytes(8, "big") + bytes(4)
    answer_to(link, gigabyte + bytes(32 << 20))
    job.wait_for("control_overflow")

    idle = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(100)]
    for connection in idle:
        connection.connect(str(job.directory / "worker-0" / "sidecar.sock"))
        connection.settimeout(PATIENCE)
    assert job.status(0)["trainer"]
    assert idle[0].recv(1) == b""
    for connection in idle:
        connection.close()
    run.finish()
