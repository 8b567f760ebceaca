"""checkpoint-dir in a bucket on loopback, of a real S3 server or of an emulator of Cloud Storage.
Each pod has a FUSE mount of its own.

With no cache and no copying, rclone's mount is as strict as Mountpoint: it takes only writes in
order to new files, and cannot rename.
"""

import os
import socket
import subprocess
import sys

import pytest
from support.checkpoint_dir import saved_steps, start_configured
from support.harness import BUILD, EventLog, free_port, poll_until

pytestmark = pytest.mark.thorough

TOOLS = BUILD / "tools/bucket"
KEY, SECRET = "test-key", "test-secret"
ENVIRONMENT = {
    "PATH": f"{TOOLS}/bin:{TOOLS}/sbin:{BUILD}/tools/gcsfuse/bin:{os.environ['PATH']}",
    "RCLONE_CONFIG": "/dev/null",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_BROWSER": "off",
    "MINIO_UPDATE": "off",
    "no_proxy": "127.0.0.1",
}


def bucket(url):
    s3 = f"--s3-provider=Minio --s3-endpoint={url} --s3-access-key-id={KEY}"
    return [":s3:bucket", *s3.split(), f"--s3-secret-access-key={SECRET}"]


def rclone(url, place):
    strict = "--vfs-cache-mode=off --disable=Copy,Move,DirMove"
    shared = "--dir-cache-time=0s --s3-directory-markers"
    return ["rclone", "mount", *bucket(url), place, *strict.split(), *shared.split()]


def s3fs(url, place):
    options = f"url={url},use_path_request_style,compat_dir,disable_negative_cache"
    return ["s3fs", "bucket", place, "-f", "-o", f"{options},stat_cache_expire=1"]


def gcsfuse(url, place):
    local = f"--anonymous-access --custom-endpoint={url}/storage/v1/ --enable-hns=false"
    local += " --disable-autoconfig --machine-type=none"  # or it asks the cloud's metadata service
    shared = "--implicit-dirs --metadata-cache-ttl-secs=0 --metadata-cache-negative-ttl-secs=0"
    return ["gcsfuse", "--foreground", *local.split(), *shared.split(), "bucket", place]


def serve_s3(servers, port, directory):
    serve = ["minio", "server", directory / "objects", f"--address=127.0.0.1:{port}"]
    servers.spawn([*serve, f"--certs-dir={directory}/certs"], ENVIRONMENT)
    servers.wait_for_text("API:")
    make_bucket = ["rclone", "mkdir", *bucket(f"http://127.0.0.1:{port}")]
    assert servers.spawn(make_bucket, ENVIRONMENT).wait() == 0


def serve_cloud_storage(servers, port, _):
    """It takes only uploads of one chunk, so no file may have 32 MiB."""

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    flags = f"--host=127.0.0.1 --port={port} --default-bucket=bucket --in-memory --quiet"
    servers.spawn([sys.executable, "-m", "gcp_storage_emulator", "start", *flags.split()])
    poll_until(listens, "the emulator")


SERVERS = {rclone: serve_s3, s3fs: serve_s3, gcsfuse: serve_cloud_storage}


@pytest.fixture(params=SERVERS)
def mount(request, tmp_path):
    """mount() gives a new mount of the bucket."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("this user may not use FUSE")
    servers = EventLog()
    places = []

    def make():
        places.append(tmp_path / f"mount-{len(places)}")
        places[-1].mkdir()
        servers.spawn(request.param(url, places[-1]), ENVIRONMENT)
        poll_until(places[-1].is_mount, "the mount")
        return places[-1]

    try:
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        SERVERS[request.param](servers, port, tmp_path)
        yield make
    finally:
        for place in places:
            subprocess.run([TOOLS / "sbin/fusermount3", "-uz", place])
        servers.close()
        print(servers.output)


def test_a_job_outlives_all_of_its_pods(make_pods, event_log, mount):
    pods = make_pods(2, shared=9 << 20, steps=11)
    flags = [[f"--checkpoint-dir={mount()}/runs/a", "--checkpoint-every=0"] for _ in range(2)]
    gates = [pods.controls.gate(index, "step-4") for index in range(2)]
    first = [pods.start(index, flags=flags[index]) for index in range(2)]
    event_log.wait_for("checkpoint_saved", step=3)
    for pod in first:
        pod.kill()
    for gate in gates:
        gate.open()
    for index in range(2):
        pods.start(index, flags=flags[1 - index])
    event_log.wait_for("rolled_back", step=3, **{"from": "disk"})
    pods.finish()
    assert saved_steps(mount() / "runs/a")[-1] == 9
    assert not event_log.events("checkpoint_not_saved")


def test_one_job_after_another(start_job, mount, tmp_path):
    def start(**settings):
        return start_configured(start_job, mount() / "run", **settings)

    first = start(steps=3, rate=1, hold=str(tmp_path / "go"))
    first.wait_for("checkpoint_saved", step=1)
    assert "in use by" in start(steps=9, rate=1000).failure()
    (tmp_path / "go").touch()
    first.finish()
    second = start(steps=6, rate=10)
    second.finish()
    assert [event["model"] for event in second.events("result")] == [2 * (3 + 30)] * 2
    steps = saved_steps(mount() / "run")
    assert len(steps) == 2 and steps[-1] == 6
    assert "holds a finished run" in start(steps=6, rate=10).failure()
