"""The status page in headless Chromium."""

import itertools
import json
import re
import shutil

import pytest
from support.controls import wait_at
from support.harness import PATIENCE, EventLog, poll_until
from support.monitoring import port_of
from websockets.sync.client import connect

pytestmark = pytest.mark.thorough


class Tab:
    """Speaks the DevTools protocol."""

    def __init__(self, socket):
        self.events = []
        self._socket = socket
        self._numbers = itertools.count()
        self._session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        self._socket.send(
            json.dumps({"id": number, "method": method, "params": params, **self._session})
        )
        while (message := json.loads(self._socket.recv(PATIENCE))).get("id") != number:
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def told(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def each(self, selector, member="textContent"):
        script = f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.{member})"
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"][
            "value"
        ]

    def await_each(self, selector, wanted, member="textContent"):
        poll_until(lambda: self.each(selector, member) == wanted, f"{selector} to be {wanted}")

    def await_ring(self, *activities):
        self.await_each("#ring g", list(activities), "classList[0]")


@pytest.fixture
def tab(tmp_path_factory):
    profile = tmp_path_factory.mktemp("profile")
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "install Chromium, as `make test-all` does"
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-port=0"]
    offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    browser = EventLog()
    try:
        browser.spawn([program, *flags, *offline, f"--user-data-dir={profile}"])
        address = browser.wait_until(lambda: re.search(r"ws://\S+", browser.output), "Chromium")
        with connect(address[0], proxy=None, max_size=None) as socket:
            yield Tab(socket)
    finally:
        browser.close()


def test_the_page_follows_a_kill_and_shows_names_as_text(event_log, make_pods, tab):
    node = '<img src=x onerror="document.body.remove()">&amp;'
    env = {"REKNIT_NODE_NAME": node}
    pods = make_pods(3, large=1001)
    gates = [pods.controls.gate(index, "step-4") for index in range(3)]
    members = [pods.start(index, flags=["--http-port=any"], env=env) for index in range(3)]
    wait_at(gates)
    address = f"http://127.0.0.1:{port_of(event_log, 0)}/"
    tab.call("Page.navigate", url=address)
    tab.await_ring("training", "training", "training")
    assert tab.each(".name small") == [node] * 3
    assert not tab.each("img")

    members[1].kill()
    tab.await_ring("paused", "missing", "paused")
    assert tab.each("#phase") + tab.each("#seated") == ["Paused", "2 of 3"]
    loading = pods.controls.gate(1, "load")
    pods.start(1, env=env)
    tab.await_ring("paused", "replaying", "paused")
    later = [pods.controls.gate(index, "step-7") for index in range(3)]
    for gate in (*gates, loading):
        gate.open()
    wait_at(later)
    tab.await_ring("training", "training", "training")
    marks = "#rows .row:nth-child(2) i"
    assert tab.each(marks, "className")[-4:] == ["training", "missing", "replaying", "training"]
    assert min(tab.each(marks, "offsetWidth")) >= 3
    assert tab.each("dd b")[2] == "1"

    assert not tab.told("Runtime.exceptionThrown") + tab.told("Log.entryAdded")
    fetched = {sent["request"]["url"] for sent in tab.told("Network.requestWillBeSent")}
    assert fetched - {"data:,"} == {address}
    members[0].kill()
    tab.await_each("#link", ["Connection lost; trying again"])
