"""Clients of a sidecar's HTTP port."""

import http.client
import json

from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from support.harness import PATIENCE


def port_of(event_log, worker, life=1):
    return event_log.wait_for("http_listening", life, pod=f"worker-{worker}")["port"]


def get(port, path, address="127.0.0.1", **headers):
    """Returns the status and the body."""
    connection = http.client.HTTPConnection(address, port, timeout=PATIENCE)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(port, address="127.0.0.1"):
    """Each sample by its name without the prefix, and then its labels' values, as "role active"."""
    status, text = get(port, "/metrics", address)
    assert status == 200
    families = list(text_string_to_metric_families(text))
    assert all(family.type != "unknown" and family.documentation for family in families)
    return {
        " ".join([sample.name.removeprefix("reknit_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def open_feed(port, **options):
    return connect(f"ws://127.0.0.1:{port}/feed", proxy=None, open_timeout=PATIENCE, **options)


def await_activities(feed, wanted):
    """Reads until the slots do what is wanted, and returns all that each has done."""
    for _ in range(int(PATIENCE * 4)):
        if job := json.loads(feed.recv(PATIENCE)).get("job"):
            tracks = [[activity for _, activity in slot["track"]] for slot in job["slots"]]
            if [track[-1] for track in tracks] == wanted:
                return tracks
    raise AssertionError(f"gave up waiting for {wanted}")
