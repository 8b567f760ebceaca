"""A real Prometheus beside the local cluster. The Prometheus Operator does not run: its part, to
turn PodMonitors into scrape configurations, is done here for the fields that the chart uses."""

import contextlib
import json
import re
from urllib.parse import urlencode

from .commands import BUILD, wait_for
from .service import Service

PROGRAM = BUILD / "tools/prometheus/bin/prometheus"
ADDRESS = ("127.0.0.1", 9090)  # in the cluster's own network
POD = "__meta_kubernetes_pod_"


def _keep(label, regex):
    return {"action": "keep", "source_labels": [POD + re.sub(r"\W", "_", label)], "regex": regex}


def _selection(matchLabels=None, matchExpressions=()):
    for key, value in (matchLabels or {}).items():
        yield _keep(f"label_{key}", value)
    for expression in matchExpressions:
        assert expression["operator"] == "Exists"
        yield _keep(f"labelpresent_{expression['key']}", "true")


def _scrape(metadata, kubeconfig, selector, podMetricsEndpoints, namespaceSelector=None):
    name = f"{metadata['namespace']}/{metadata['name']}"
    (endpoint,) = podMetricsEndpoints
    assert endpoint.keys() <= {"port", "interval", "relabelings"}
    assert namespaceSelector in (None, {"any": True})
    namespaces = {"names": [] if namespaceSelector else [metadata["namespace"]]}
    return {
        "job_name": name,
        "scrape_interval": endpoint["interval"],
        "kubernetes_sd_configs": [
            {"role": "pod", "kubeconfig_file": str(kubeconfig), "namespaces": namespaces}
        ],
        "relabel_configs": [
            {"action": "drop", "source_labels": [POD + "phase"], "regex": "Failed|Succeeded"},
            *_selection(**selector),
            _keep("container_port_name", endpoint["port"]),
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
            {"source_labels": [POD + "container_name"], "target_label": "container"},
            {"source_labels": [POD + "name"], "target_label": "pod"},
            {"target_label": "endpoint", "replacement": endpoint["port"]},
            *(
                {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
                for rule in endpoint.get("relabelings", [])
            ),
        ],
    }


class Prometheus:
    def __init__(self, cluster):
        self._cluster = cluster

    def ask(self, path, **parameters):
        status, text = self._cluster.request(ADDRESS, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {text}"
        return json.loads(text)["data"]

    def is_ready(self):
        with contextlib.suppress(ConnectionError):
            return self._cluster.request(ADDRESS, "/-/ready")[0] == 200


@contextlib.contextmanager
def running(cluster):
    """Scrapes what the cluster's PodMonitors select."""
    monitors = json.loads(cluster.kubectl("get", "podmonitors", "-A", "-o", "json"))["items"]
    scrapes = [_scrape(each["metadata"], cluster.kubeconfig, **each["spec"]) for each in monitors]
    (cluster.directory / "prometheus.json").write_text(json.dumps({"scrape_configs": scrapes}))
    service = Service(cluster.directory, "prometheus")
    flags = ("--config.file=prometheus.json", "--storage.tsdb.path=prometheus")
    try:
        listen = "--web.listen-address={}:{}".format(*ADDRESS)
        service.start(*cluster.command(PROGRAM, listen, *flags))
        prometheus = Prometheus(cluster)
        wait_for("Prometheus", lambda: not service.pid or prometheus.is_ready())
        assert service.pid, service.log.read_text()
        yield prometheus
    except TimeoutError:
        print(service.log.read_text())
        raise
    finally:
        service.kill()
