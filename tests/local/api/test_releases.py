"""A library and a sidecar of different releases refuse each other, and say why."""

import os
import socket
import struct
import subprocess
import sys

from support.harness import BUILD, PATIENCE, poll_until

# Version 1's request to join, and its answer, as far as a later release reads them.
VERSION_1 = struct.pack("<I", 1) + bytes(32)


def test_a_sidecar_refuses_a_library_of_another_release_and_goes_on(start_job):
    job = start_job(1, [sys.executable, "-c", "import signal; signal.pause()"])
    directory = job.directory / "worker-0"
    poll_until((directory / "sidecar.sock").exists, "the socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as library:
        library.settimeout(PATIENCE)
        library.connect(str(directory / "sidecar.sock"))
        library.send(VERSION_1)
        (version,) = struct.unpack_from("<I", library.recv(8192))
        assert library.recv(1) == b""
    job.wait_for("peer_refused")
    message = job.events("peer_refused")[0]["message"]
    assert "different releases" in message
    assert f"speaks version {version}, and the other side version 1" in message
    assert job.status(0)["reason"] == ""


def test_a_library_refuses_a_sidecar_of_another_release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("old")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sidecar:
        sidecar.settimeout(PATIENCE)
        sidecar.bind(str(directory / "sidecar.sock"))
        sidecar.listen()
        library = str(BUILD / "lib" / "libreknit.so")
        environment = {**os.environ, "REKNIT_DIR": str(directory), "REKNIT_LIBRARY": library}
        command = [sys.executable, "-c", "import reknit; reknit.init()"]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as trainer:
            with sidecar.accept()[0] as connection:
                connection.recv(8192)
                connection.send(VERSION_1)
            complaint = trainer.communicate(timeout=PATIENCE)[1].decode()
    assert trainer.returncode == 70
    assert "different releases" in complaint and "the other side version 1" in complaint
    assert "Use the same release" in complaint
