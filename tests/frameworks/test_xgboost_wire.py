"""The parser of XGBoost's tracker protocol, on bytes that XGBoost would not send."""

import contextlib
import io
import json
import random
import struct

import pytest
from reknit.xgboost import wire


class Script:
    """A stream that gives a few bytes at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def recv(self, size):
        return self.data.read(min(size, 7))

    def sendall(self, data):
        pass


def request(body, length=None):
    texts = [b"{}", body if isinstance(body, bytes) else json.dumps(body).encode()]
    lengths = [2, len(texts[1]) if length is None else length]
    framed = (struct.pack("i", n) + text for n, text in zip(lengths, texts, strict=True))
    return struct.pack("i", 0xFF99) + b"".join(framed)


START = {"cmd": 1, "port": 4000, "error_port": 4001}


def test_requests_are_read_to_their_end_and_no_further():
    stream = Script(request(START) + request(b'{"cmd":4,"msg":"a\t\xff"}') + request({"cmd": 2}))
    assert wire.read_request(stream) == wire.Start(4000, 4001)
    assert wire.read_request(stream) == wire.Report("a\t\ufffd", is_error=False)
    assert wire.read_request(stream) is None


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"GET / HTTP/1.1\r\n", "magic"),
        (request(START)[:-1], "ended after"),
        (request(START, -1), "cannot have -1 bytes"),
        (request(START, 2**31 - 1), "cannot have"),
        (request(b"[" * 100_000), "not JSON"),
        (request(b'{"cmd":' + b"1" * 5000 + b"}"), "not JSON"),
        (request([1]), "not a JSON object"),
        (request({"cmd": True}), "lacks the int 'cmd'"),
        (request({"cmd": 9}), "unknown"),
        (request({**START, "port": 65536}), "not a port"),
        (request({"cmd": 4, "msg": None}), "lacks the str 'msg'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_named(data, complaint):
    with pytest.raises(wire.ProtocolError, match=complaint):
        wire.read_request(Script(data))


def test_damaged_requests_raise_nothing_else():
    rng = random.Random(0)
    refused = 0
    for _ in range(3000):
        data = bytearray(request(START))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        refused += 1
        with contextlib.suppress(wire.ProtocolError):
            wire.read_request(Script(data))
            refused -= 1
    assert refused > 2500


def test_a_forged_address_is_noticed():
    with pytest.raises(wire.ProtocolError, match="not given"):
        wire.pass_addresses(Script(b""), Script(bytes(200)), 0, [4000, 4001])


def test_the_tree_is_binomial():
    peers = [wire.tree_peers(rank, 7) for rank in range(7)]
    assert peers == [{1, 2, 4}, {0}, {0, 3}, {2}, {0, 5, 6}, {4}, {4}]
