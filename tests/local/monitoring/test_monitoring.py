"""The sidecar's metrics, and the feed of its status page."""

import contextlib
import socket

import pytest
from support.controls import ENDLESS, wait_at
from support.harness import PATIENCE, poll_until, reknit
from support.monitoring import await_activities, get, open_feed, port_of, scrape
from websockets.exceptions import InvalidStatus


def recoveries(port):
    counts = {name: n for name, n in scrape(port).items() if name.startswith("recoveries_total")}
    return {name.split()[1]: count for name, count in counts.items() if count}


def test_a_lost_worker_and_a_crash_show_in_metrics_and_feed(training):
    run = training(3, large=1001)
    job = run.start_held_at("step-4", http_port="any")
    port = port_of(job, 0)
    with open_feed(port) as feed:
        await_activities(feed, ["training"] * 3)
        before = scrape(port)
        assert before["role active"] == before["ring_phase Running"] == 1
        assert (before["slot"], before["ring_workers"], before["pauses_total"]) == (0, 3, 0)

        joining, loading = run.gate(1, "init"), run.gate(1, "load")
        job.kill_workers(1)
        await_activities(feed, ["paused", "missing", "paused"])
        poll_until(lambda: scrape(port)["worker_seconds_total paused"] > 0, "a pause to count")
        joining.open()
        loading.reached()
        await_activities(feed, ["paused", "replaying", "paused"])
        run.advance_to("step-5")
        tracks = await_activities(feed, ["training"] * 3)
        assert tracks[0][-3:] == ["training", "paused", "training"]
        assert tracks[1][-4:] == ["training", "missing", "replaying", "training"]

        status = job.status(0)
        figures = {n: status[n] for n in ("step", "calls", "journal_bytes", "journal_limit_bytes")}
        poll_until(lambda: figures.items() <= scrape(port).items(), figures)
        after = scrape(port)
        resumed = job.wait_for("ring_resumed", pod="worker-0")
        for phase in ("wait", "transfer", "replay"):
            assert after[f"pause_seconds_total {phase}"] == resumed[f"{phase}_ms"] / 1000
        assert 0 < after["goodput_ratio"] < 1
        assert after["collective_duration_seconds_sum allreduce"] > 0
        assert after["collective_duration_seconds_count checkpoint"] == 1
        assert recoveries(port) == {"replacement": 1}

        loading = run.gate(0, "load")
        run.kill_trainer(0)
        await_activities(feed, ["replaying", "paused", "paused"])
        poll_until(lambda: scrape(port)["worker_seconds_total replaying"] > 0, "a replay to count")
        run.advance_to("step-7")
        await_activities(feed, ["training"] * 3)
        assert recoveries(port) == {"replacement": 1, "trainer_restart": 1}
    run.finish(restarted=[0, 1])


def test_a_hand_over_and_a_shrink_are_counted_by_kind(training):
    run = training(3, **ENDLESS)
    job = run.start_training(spares=1, http_port="any", min_workers=2, restart_delay="1h")
    port, spare = port_of(job, 0), port_of(job, 3)
    assert scrape(spare)["role spare"] == 1
    assert "goodput_ratio" not in scrape(spare)
    job.give_notice(1)
    job.wait_for("worker_ended", worker=1)
    poll_until(lambda: scrape(spare)["slot"] == 1, "the spare's new role")
    job.kill_workers(2)
    job.wait_for("ring_shrunk", pod="worker-0")
    assert recoveries(port) == {"hand_over": 1, "shrink": 1}
    with open_feed(spare) as feed:
        await_activities(feed, ["training", "training", "dropped"])


def test_a_rollback_is_counted_once(training):
    run = training(2, large=1001)
    job = run.start_held_at("step-5", http_port="any")
    change = run.tell(1, "change-replayed-call")
    run.kill_trainer(1)
    job.wait_for("rolled_back", pod="worker-0")
    change.unlink()
    run.advance_to("step-7")
    assert recoveries(port_of(job, 0)) == {"rollback_memory": 1}
    assert job.status(0)["recoveries"] == 1


def start_pod(make_pods, port):
    pods = make_pods(1, large=1001)
    gate = pods.controls.gate(0, "step-4")
    pods.start(0, address="127.0.0.77", flags=[f"--http-port={port}"])
    wait_at([gate])
    return pods


def test_the_pods_address_gives_only_numbers_and_idle_clients_keep_nobody_out(event_log, make_pods):
    pods = start_pod(make_pods, 0)
    port = port_of(event_log, 0)
    with contextlib.ExitStack() as clients:
        feeds = [clients.enter_context(open_feed(port)) for _ in range(8)]
        with pytest.raises(InvalidStatus, match="503"):
            open_feed(port)
        for address in ("127.0.0.1", "127.0.0.77"):
            idle = [socket.create_connection((address, port), PATIENCE) for _ in range(100)]
            for connection in idle:
                clients.enter_context(connection)
            assert scrape(port, address)["ring_workers"] == 1
            assert idle[0].recv(1) == b""
        assert feeds[0].ping().wait(PATIENCE)

    assert "worker-0" not in get(port, "/metrics", "127.0.0.77")[1]
    for path in ("/", "/feed"):
        assert get(port, path, "127.0.0.77", Host="localhost")[0] == 403
        assert get(port, path, Host="rebound.test")[0] == 403
    with pytest.raises(InvalidStatus, match="403"):
        open_feed(port, origin="http://other.test")
    with pytest.raises(ConnectionError):
        get(port, "/", Cookie="x" * 20_000)
    status, page = get(port, "/")
    assert status == 200
    assert page.endswith("</html>\n")
    pods.finish()


def test_a_port_that_is_taken_does_not_stop_the_job(event_log, make_pods):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        pods = start_pod(make_pods, taken.getsockname()[1])
        assert "already in use" in event_log.wait_for("http_unavailable")["message"]
    pods.finish()


def test_the_port_is_left_to_the_trainer_until_its_init(training):
    run = training(1, large=1001)
    gate = run.gate(0, "init")
    job = run.start(http_port="any")
    gate.reached()
    poll_until(lambda: job.status(0)["leader"], "the sidecar to be well under way")
    assert not job.events("http_listening")
    run.advance_to("step-4")
    assert f"http://127.0.0.1:{port_of(job, 0)}/" in job.wait_for("http_listening")["message"]


@pytest.mark.parametrize(("port", "advice"), [("http", "any or off"), (65535, "at most 65534")])
def test_a_bad_port_is_refused(port, advice):
    refusal = reknit("run", "-n", 2, "--http-port", port, "--", "true")
    assert refusal.returncode == 2
    assert advice in refusal.stderr
