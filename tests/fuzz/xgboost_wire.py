"""The XGBoost adapter's parsers, under atheris. It takes libFuzzer's flags."""

import contextlib
import io
import json
import struct
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["reknit.xgboost.wire"]):
    from reknit.xgboost import wire

PORTS = [4000, 4001, 4002]


class Script(io.BytesIO):
    """A stream that gives a few bytes at a time, and keeps what it is sent."""

    sent = b""

    def recv(self, size):
        assert 0 < size <= 65536
        return self.read(min(size, 50))

    def sendall(self, data):
        self.sent += data


def framed(*texts):
    return struct.pack("i", 0xFF99) + b"".join(struct.pack("i", len(t)) + t for t in texts)


def encoded(request):
    match request:
        case wire.Start(port, error_port):
            assert 0 < port < 65536 and 0 < error_port < 65536
            message = {"cmd": 1, "port": port, "error_port": error_port}
        case wire.Report(text, is_error):
            message = {"cmd": 3 if is_error else 4, "msg": text}
        case _:
            message = {"cmd": 2}
    return json.dumps(message).encode()


def check_request(data):
    """What is accepted needs no byte beyond those that were read, and can be said again."""
    stream = Script(data)
    try:
        request = wire.read_request(stream)
    except wire.ProtocolError:
        return
    assert wire.read_request(Script(data[: stream.tell()])) == request
    assert wire.read_request(Script(framed(b"{}", encoded(request)))) == request


def addresses_from(rank):
    order = [(rank - hop) % len(PORTS) for hop in range(len(PORTS))]
    hosts = wire.HOST.encode().ljust(64, b"\0") * len(PORTS)
    return hosts + b"".join(struct.pack("i", PORTS[owner]) for owner in order)


def check_addresses(data):
    """Only the addresses that were given out pass, and none of the worker's bytes go further."""
    previous, passed = Script(), False
    with contextlib.suppress(wire.ProtocolError):
        wire.pass_addresses(previous, Script(data), 1, PORTS)
        passed = True
    assert passed == data.startswith(addresses_from(2))
    assert addresses_from(1).startswith(previous.sent)


def check(data):
    check_request(data)
    check_request(framed(b"{}", data))  # with a length that holds
    check_addresses(data)


if __name__ == "__main__":
    bodies = [encoded(one) for one in (wire.Start(1, 2), wire.Report("text", True), None)]
    for number, seed in enumerate([*bodies, framed(b"{}", bodies[0]), addresses_from(2)]):
        Path(f"corpus/made-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
