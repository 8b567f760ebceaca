"""Goes beyond docs/internals/limits.md, with too little memory to take what is offered."""

import contextlib
import http.server
import itertools
import os
import re
import ssl
import subprocess
import sys
import threading

import pytest
from support import procfs
from support.checkpoint_dir import expire_leases
from support.harness import ENVIRONMENT, REKNIT, ROOT, TRAINERS_DIR, poll_until

MIB = 1 << 20
TRAINER = [sys.executable, TRAINERS_DIR / "python/limit_trainers.py"]
ENDLESS_BODY = itertools.repeat(b" " * MIB)
DEEP_BODY = [b"[" * 100_000 + b"]" * 100_000]

# The start of each row of the page, and of the name of the test that holds the product to it.
TESTS = {
    "Workers": "too_large_a_job_is_refused",
    "Processes": "too_large_a_job_is_refused",
    "Ranks": "too_large_a_job_is_refused",
    "A call, or a checkpoint": "too_little_memory_is_an_error",
    "A trainer's calls in flight": "a_trainer_that_runs_ahead_waits",
    "`must_match`": "too_long_a_must_match",
    "A control message": "a_sidecar_with_little_memory",
    "Handshakes": "a_replacement_gets_in_through_a_crowd",
    "Unfinished hellos": "a_replacement_gets_in_through_a_crowd",
    "Those that ask for the job's TLS server name": "handshakes_take_little_memory",
    "Connections to the sidecar's socket": "a_sidecar_with_little_memory",
    "Connections to the webhook": "a_crowd_neither_keeps_out",
    "An admission request": "too_large_a_body_is_refused",
    "Its nesting": "json_beyond_a_limit",
    "Its values": "json_beyond_a_limit",
    "Members of": "json_beyond_a_limit",
    "All requests and replies": "bodies_that_never_end",
    "A reply of the Kubernetes API": "the_api_answers_with_too_much",
    "A reply of a metadata service": "a_metadata_service_answers_with_too_much",
    "A checkpoint's manifest": "a_vast_manifest",
    "Nesting of other JSON": "the_api_answers_with_too_much",
    "A message of XGBoost": "xgboost_sends_its_tracker_too_much",
}


def test_every_limit_on_the_page_has_a_test():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/local/*/test_*.py"))
    page = (ROOT / "docs/internals/limits.md").read_text()
    for row in re.findall(r"^\| (.+?) \|", page, re.M)[1:]:
        names = [name for start, name in TESTS.items() if row.startswith(start)]
        assert names and f"def test_{names[0]}" in sources, row


def capped(mebibytes):
    """A wrapper. It allows for the stacks of a sidecar's threads, which count though unused."""
    return ["prlimit", f"--stack={8 * MIB}:", f"--data={(96 + mebibytes) * MIB}"]


class Gusher(http.server.ThreadingHTTPServer):
    """On loopback. It answers with the blocks of `body`, unless it is asked for a token."""

    def __init__(self, body, tls=None):
        super().__init__(("127.0.0.1", 0), Gush)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.body = body
        self.asked = 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Gush(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        wants_token = self.path.endswith("/token")
        self.server.asked += not wants_token
        with contextlib.suppress(OSError):
            self.send_response(200)
            self.send_header("Connection", "close")
            if self.server.body is DEEP_BODY and not wants_token:
                self.send_header("Content-Length", len(DEEP_BODY[0]))
            self.end_headers()
            for block in [b"token"] if wants_token else self.server.body:
                self.wfile.write(block)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("body", "complaint"), [(ENDLESS_BODY, "is too long"), (DEEP_BODY, "is malformed")]
)
def test_a_metadata_service_answers_with_too_much(training, body, complaint):
    with Gusher(body) as service:
        run = training(1)
        address = {"REKNIT_METADATA_URL": f"http://127.0.0.1:{service.server_port}"}
        job = run.start_held_at("step-4", cloud_notices="aws", env=address, wrapper=capped(16))
        assert complaint in job.wait_for("cloud_notices_unavailable")["error"]
        poll_until(lambda: service.asked > 1, "the next poll")
        run.finish()


@pytest.fixture
def account(tmp_path):
    """A service account's files, and the key of the server that they trust."""
    (tmp_path / "namespace").write_text("lab")
    (tmp_path / "token").write_text("token")
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout server.key -out ca.crt"
    names = "-subj /CN=api -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


@pytest.mark.parametrize(
    ("body", "complaint"), [(ENDLESS_BODY, "is over 64"), (DEEP_BODY, "is not JSON")]
)
def test_the_api_answers_with_too_much(event_log, credentials, account, body, complaint):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(account / "ca.crt", account / "server.key")
    with Gusher(body, tls) as api:
        env = {f"REKNIT_{name}": "one" for name in ("POD_NAME", "POD_UID", "NODE_NAME")}
        env["REKNIT_POD_IP"] = env["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
        env["KUBERNETES_SERVICE_PORT"] = str(api.server_port)
        flags = ["--workers=1", "--log-format=json", "--ring=ring", "--account", account]
        flags += ["--credentials", credentials, "--dir", account]
        sidecar = event_log.spawn([*capped(128), REKNIT, "sidecar", *flags], env)
        assert complaint in event_log.wait_for("roster_unavailable")["error"]
        poll_until(lambda: api.asked > 1, "the next try")
        assert sidecar.poll() is None
        event_log.close()


def test_a_vast_manifest_counts_as_damage(training, tmp_path):
    flags = {"checkpoint_dir": tmp_path, "checkpoint_every": "0s"}
    job = training(1).start_held_at("step-4", **flags)
    job.wait_for("checkpoint_saved", step=3)
    job.process.kill()
    job.wait()
    expire_leases(tmp_path)
    os.truncate(next(tmp_path.glob("checkpoint-*-s3/manifest.json")), 1024 * MIB)
    job = training(1).start(wrapper=capped(16), **flags)
    assert "none is valid" in job.failure()
    assert "is over 16" in job.wait_for("checkpoint_damaged", step=3)["message"]


def test_too_long_a_must_match_is_refused(start_job):
    job = start_job(1, [*TRAINER, "must_match"], env=ENVIRONMENT, wrapper=capped(160))
    job.finish()
    refusals = [event["text"] for event in job.events("refused")]
    assert len(refusals) == 2 and all("more than 4095 bytes" in text for text in refusals)


def test_a_trainer_that_runs_ahead_waits(start_job, tmp_path):
    command = [*TRAINER, "runs_ahead", tmp_path / "go"]
    job = start_job(2, command, env=ENVIRONMENT, wrapper=capped(160))
    trainer = job.wait_for("started", calls=256)["pid"]
    poll_until(lambda: procfs.stat(trainer)[0] == "S", "the trainer to sleep")
    (tmp_path / "go").touch()
    job.finish()
    assert job.events("started", calls=257, let_go=True) and not job.events("trainer_lost")


def test_xgboost_sends_its_tracker_too_much(event_log):
    event_log.spawn([*TRAINER, "tracker"], ENVIRONMENT)
    assert f"cannot have {1 << 30} bytes" in event_log.wait_for("refused")["text"]
