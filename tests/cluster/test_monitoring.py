"""The chart's PodMonitors and dashboard, with a real Prometheus. Grafana does not run: the test
fills in the dashboard's variables and legends itself."""

import json
import math
import os
import re
import signal
import time

import pytest
from harness import prometheus
from harness.cluster import OPERATOR, OPERATOR_NAMESPACE, Namespace
from harness.commands import CommandError, run, wait_for
from harness.training import fields
from workloads import Counter, bare_pod, replicated

YEAR = 365 * 24 * 3600


class Dashboard:
    def __init__(self, server, text):
        self._server = server
        self._model = json.loads(text)
        self._start = time.time()
        self.panels = {panel["title"]: panel["targets"] for panel in self._model["panels"]}
        self.variables = {each["name"]: each for each in self._model["templating"]["list"]}

    def _fill(self, query, chosen):
        values = {name: each.get("allValue") for name, each in self.variables.items()}
        # Grafana's is at least four times the scrape interval.
        values |= {"__rate_interval": "8s", **chosen}
        return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)

    def options(self, variable, **chosen):
        query = self._fill(self.variables[variable]["query"], chosen)
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        return self._server.ask(f"label/{label}/values", **{"match[]": selector})

    def curves(self, title, window="10m", **chosen):
        """Maps each legend to its values, with None where there is a gap."""
        curves = {}
        start = math.floor(self._start)
        times = range(start, math.floor(time.time()))
        for target in self.panels[title]:
            query = self._fill(target["expr"], chosen).replace("10m", window)
            span = {"start": start, "end": times[-1], "step": 1}
            for series in self._server.ask("query_range", query=query, **span)["result"]:
                labels = series["metric"]
                legend = re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"]).format(**labels)
                assert legend not in curves, f"{title} shows {legend} twice"
                values = {at: float(value) for at, value in series["values"] if value != "NaN"}
                curves[legend] = [values.get(at) for at in times]
        return curves

    def drawn(self, title, **chosen):
        curves = self.curves(title, **chosen).items()
        return {legend: [v for v in values if v is not None] for legend, values in curves}

    def now(self, title, **options):
        curves = self.curves(title, **options).items()
        return {legend: values[-1] for legend, values in curves if values[-1] is not None}


def await_targets(server, pods):
    def scraped():
        targets = server.ask("targets")["activeTargets"]
        names = sorted(each["labels"]["pod"] for each in targets if each["health"] == "up")
        return names == sorted(pods) and len(targets) == len(pods) and targets

    return wait_for(f"Prometheus to scrape {pods} and nothing else", scraped, timeout=60)


def check_job_panels(dashboard, ring, pause_seconds):
    """Returns the titles that it has checked."""
    seen = []

    def drawn(title):
        seen.append(title)
        assert not dashboard.curves(title, namespace="elsewhere")
        assert not dashboard.curves(title, ring="(another|job)")
        curves = dashboard.drawn(title, ring=f"({ring}|another)")
        return {legend.removeprefix(ring).strip(): values for legend, values in curves.items()}

    (goodput,) = drawn("Goodput of the worst worker").values()
    assert 0 <= min(goodput) < 1 and max(goodput) == 1
    (steps,) = drawn("Checkpoint step").values()
    assert 0 < steps[0] < steps[-1]
    workers = {legend: values[-1] for legend, values in drawn("Workers").items()}
    assert workers == {"in a slot": 2, "wanted": 2, "spare": 1, "stalled": 0}
    recoveries = drawn("Recoveries by kind, over 10 minutes")
    assert {kind: values[-1] for kind, values in recoveries.items()} == {
        "hand_over": 1,
        "replacement": 1,
    }
    phases = drawn("Pause time by phase, over 10 minutes")
    assert phases.keys() == {"wait", "transfer", "replay"}
    assert sum(values[-1] for values in phases.values()) >= pause_seconds * 0.999 > 0
    (journal,) = drawn("Fullest journal").values()
    assert 0 < min(journal) <= max(journal) < 1

    rates = drawn("Collectives a second")
    medians = drawn("Collective latency, median")
    tails = drawn("Collective latency, 99th percentile")
    assert rates.keys() == medians.keys() == tails.keys() == {"allreduce", "checkpoint"}
    # The trainer sleeps for 0.1 s in each step, and makes a checkpoint in one of seven.
    assert max(rates["checkpoint"]) < max(rates["allreduce"]) < 15
    assert all(0 < max(medians[kind]) <= max(tails[kind]) <= 60 for kind in rates)
    return seen


def check_operator_panels(dashboard):
    seen = []

    def peaks(title):
        seen.append(title)
        return {legend: max(values) for legend, values in dashboard.drawn(title).items()}

    def above_zero(title):
        return {legend for legend, peak in peaks(title).items() if peak > 0}

    assert peaks("Rings by phase")["Running"] == 1
    assert above_zero("Operator: admissions") == {"allowed", "refused"}
    assert above_zero("Operator: latency, 99th percentile") == {"admission", "reconcile"}
    assert "ok" in above_zero("Operator: reconciles")
    assert peaks("Operator: failed watches") == {"failures": 0}
    assert 19 * YEAR < peaks("Operator: certificate expires in")["time left"] <= 20 * YEAR
    return seen


@pytest.mark.thorough
def test_the_dashboard_shows_a_hand_over_and_a_replacement(lone_namespace):
    namespace, cluster = lone_namespace, lone_namespace.cluster
    system = Namespace(cluster, OPERATOR_NAMESPACE)
    cluster.define_stand_in("monitoring.coreos.com/v1", "PodMonitor")
    cluster.upgrade_reknit(
        "--set=podMonitor.enabled=true,podMonitor.interval=1s,dashboard.enabled=true"
    )
    operators = [pod["metadata"]["name"] for pod in system.list("pods")]
    training = Counter(namespace, replicated("Deployment", 3, workers=2))
    witness, leaver = training.await_training()
    training.await_ring(spares=1)
    ring = training.ring()["metadata"]["name"]

    # Prometheus never sees this counter at 0, as with the rollback of a job that lost every pod.
    (spare,) = set(training.pods()) - {witness, leaver}
    namespace.kubectl("delete", "pod", leaver)
    training.await_hand_over(witness, leaver, spare)
    training.await_ring(spares=1)

    with prometheus.running(cluster) as server:
        dashboard = Dashboard(server, system.get(f"cm/{OPERATOR}-dashboard")["data"]["reknit.json"])
        for target in await_targets(server, [*operators, *training.pods()]):
            host, port = target["labels"]["instance"].split(":")
            status, text = cluster.request((host, int(port)), "/metrics")
            assert status == 200 and "reknit_" in text
            run("promtool", "check", "metrics", stdin=text)

        with pytest.raises(CommandError, match="workers"):
            namespace.create(bare_pod("mistaken", workers=0))
        # A frozen sidecar can act on no notice.
        lost = training.pods()[spare]
        node = cluster.nodes[lost["spec"]["nodeName"]]
        os.kill(node.container_pid(lost, "reknit"), signal.SIGSTOP)
        training.force_delete(spare)
        training.await_recovery([witness])
        training.await_ring(spares=1)
        await_targets(server, [*operators, *training.pods()])
        wait_for("a scrape", lambda: dashboard.now("Workers").get(f"{ring} spare") == 1)
        wait_for("goodput", lambda: dashboard.now("Goodput of the worst worker") == {ring: 1})

        assert dashboard.variables.keys() == {"datasource", "namespace", "ring"}
        assert dashboard.options("namespace") == [namespace.name]
        assert dashboard.options("ring", namespace=namespace.name) == [ring]
        assert dashboard.options("ring", namespace="elsewhere") == []
        pauses = [fields(line) for line in training.events(witness, "ring_resumed")]
        paused = sum(float(pause["pause_ms"]) for pause in pauses) / 1000
        checked = check_job_panels(dashboard, ring, paused) + check_operator_panels(dashboard)
        assert sorted(checked) == sorted(dashboard.panels)

        recoveries = "Recoveries by kind, over 10 minutes"
        wait_for("recoveries to age", lambda: not dashboard.now(recoveries, window="5s"))
        idle = "unfinished, with no running pod"
        assert dashboard.now("Rings by phase")[idle] == 0
        namespace.kubectl("scale", f"deployment/{training.name}", "--replicas=0")
        namespace.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
        wait_for("an idle Ring", lambda: dashboard.now("Rings by phase").get(idle) == 1)
