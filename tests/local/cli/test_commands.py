"""The behaviour of `reknit` itself."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from support import procfs
from support.harness import BUILD, PATIENCE, REKNIT, poll_until, reknit

REPORT_PID = """echo '{"event": "child", "pid": '$!'}'"""
SLEEP_WITH_A_CHILD = ["sh", "-c", f"sleep 600 & {REPORT_PID}; wait"]
IDENTITY = {
    "REKNIT_POD_NAME": "pod",
    "REKNIT_POD_UID": "uid",
    "REKNIT_POD_IP": "127.0.0.1",
    "REKNIT_NODE_NAME": "node",
}


SUBCOMMANDS = ["run", "sidecar", "status", "ready"]
COMMANDS = ["reknit", "reknit-exec", "reknit-operator", *(f"reknit {one}" for one in SUBCOMMANDS)]


def ask(command, flag):
    program, *words = command.split()
    line = [BUILD / "bin" / program, *words, flag]
    return subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("flag", ["--help", "-h"])
@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, flag):
    answer = ask(command, flag)
    assert (answer.returncode, answer.stderr) == (0, "")
    assert answer.stdout.startswith(f"Usage: {command} ")


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_help_as_a_command(subcommand):
    assert reknit("help", subcommand).stdout.startswith(f"Usage: reknit {subcommand} ")


@pytest.mark.parametrize("command", COMMANDS)
def test_version(command):
    answer = ask(command, "--version")
    assert (answer.returncode, answer.stderr) == (0, "")
    assert re.fullmatch(rf"{command.split()[0]} \d+\.\d+\.\d+\n", answer.stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_unknown_flag(command):
    answer = ask(command, "--frobnicate")
    assert (answer.returncode, answer.stdout) == (2, "")
    assert "--frobnicate" in answer.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", "Usage"),
        ("walk", '"walk"'),
        ("run -n 2 --spare 1 true", "did you mean --spares?"),
        ("run -- true", "-n 4"),
        ("run -n 2", "command"),
        ("run -n 0 -- true", '"0"'),
        ("run -n=many -- true", '"many"'),
        ("run -n 100000 -- true", "1024"),
        ("run -n2 --spares -1 -- true", '--spares is "-1"'),
        ("run -n 2 --memory lots -- true", '"lots"'),
        ("run -n 2 --rejoin-timeout -- true", "--rejoin-timeout"),
        ("run -n 2 --colour=red -- true", "--colour"),
        ("run -n 2 --min-workers 3 -- true", "at most the number of workers"),
        ("run -n 2 --cloud-notices moon -- true", "aws, gcp or azure"),
        ("run -n 2 --trace=perhaps -- true", '"perhaps"'),
        ("run -n 2 --checkpoint-dir -- true", "--checkpoint-dir"),
        ("sidecar --workers 2 --min-workers 3", "at most the number of workers"),
        ("run -n 2 --dir", "--dir needs a value"),
        ("run -x", "-x"),
        ("status --json=yes", "takes no value"),
        ("status --workers 2", "--workers"),
        ("ready now", '"now"'),
        ("sidecar --credentials c --roster-dir r", "--workers"),
        ("sidecar --workers 2 --credentials c --ring r", "--account"),
        ("sidecar --workers 2 --data-port 65536", "65535"),
        ("sidecar --workers 2 --credentials c --roster-dir r", "REKNIT_POD_NAME"),
    ],
)
def test_usage_errors(arguments, named):
    answer = reknit(*arguments.split(), env={})
    assert (answer.returncode, answer.stdout) == (2, "")
    assert named in answer.stderr


@pytest.mark.parametrize("command", ["status", "ready"])
def test_no_sidecar(command, tmp_path):
    answer = reknit(command, env={"REKNIT_DIR": str(tmp_path)})
    assert answer.returncode == 1
    assert str(tmp_path) in answer.stderr


def test_a_sidecar_without_its_credentials(tmp_path):
    flags = ["--dir", tmp_path, "--roster-dir", tmp_path, "--credentials", tmp_path / "absent"]
    answer = reknit("sidecar", "--workers=1", *flags, env=IDENTITY)
    assert answer.returncode == 1
    assert "absent" in answer.stderr


def test_status(training):
    run = training(3)
    job = run.start_held_at("step-4")
    status = job.status(2)
    expected = {"pod": "worker-2", "phase": "Running", "slot": 2, "state": "live", "step": 3}
    expected |= {"role": "active", "notice": "", "spares": 0, "generation": 0}
    assert expected.items() <= status.items()
    assert [slot["pod"] for slot in status["slots"]] == ["worker-0", "worker-1", "worker-2"]
    assert len({slot["node"] for slot in status["slots"]}) == 3
    table = reknit("status", "--dir", job.directory).stdout
    assert re.search(r"^Job: +Running", table, re.MULTILINE)
    assert re.search(r"^2 +worker-2 +node-2 +127\.0\.0\.1 +active +-$", table, re.MULTILINE)


def test_the_trainers_environment_and_process_group(start_job, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = "echo seen $$ $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $OMP_NUM_THREADS"
    job = start_job(3, ["sh", "-c", script + " $REKNIT_DIR $REKNIT_LIBRARY; exec sleep 600"])
    job.wait_until(lambda: job.output.count("seen ") == 3, "the trainers")
    for line in [line for line in job.lines if line.startswith("seen ")]:
        _, pid, *numbers, directory, library = line.split()
        worker = int(directory.removeprefix(f"{job.directory}/worker-"))
        assert numbers == ["3", "0", "1", "1"]
        assert os.path.samefile(library, BUILD / "lib" / "libreknit.so")
        assert os.getpgid(int(pid)) == job.group(worker)


def test_a_command_that_does_not_exist(start_job):
    reason = start_job(2, ["no-such-trainer"]).failure()
    assert 'cannot run "no-such-trainer": No such file' in reason


def test_work_after_finalize_is_awaited_and_its_exit_code_passed_on(training):
    run = training(2)
    run.tell(1, "fail-at-end")
    end = run.gate(1, "end")
    job = run.start()
    end.reached()
    finished = job.wait_for("trainer_done", pod="worker-0")
    poll_until(lambda: not procfs.is_alive(finished["pid"]), "the other trainer to exit")
    end.open()
    assert job.wait() == 9
    assert job.events("trainer_done", pod="worker-1")
    assert len(job.events("trainer_started")) == 2


@pytest.mark.parametrize("part", ["sidecar", "reknit-exec"])
def test_a_worker_is_replaced_whole_when_a_part_of_it_ends(training, part):
    run = training(2)
    job = run.start_held_at("step-4")
    trainer = run.trainers(1)[0]["pid"]
    old = [job.group(1), procfs.parent(trainer), trainer]
    os.kill(old[part == "reknit-exec"], signal.SIGKILL)
    job.wait_for("worker_started", 2, worker=1)
    assert not any(map(procfs.is_alive, old))
    run.finish(restarted=[1])


def test_a_worker_that_keeps_ending_is_started_less_often(training):
    run = training(2)
    job = run.start_held_at("step-4")
    run.tell(1, "change-dataset")
    job.kill_workers(1)
    job.wait_for("worker_ended", 4)
    assert [event["delay_ms"] for event in job.events("worker_ended")[:4]] == [0, 0, 250, 500]


def test_sidecars_that_cannot_start(training):
    run = training(1)
    job = run.start_held_at("step-4")
    (job.directory / "credentials" / "tls.key").unlink()
    job.kill_workers(0)
    assert "sidecar of worker-0" in job.failure()
    assert "tls.key" in job.events("start_failed")[0]["message"]


def test_an_incomplete_installation(tmp_path):
    alone = shutil.copy(REKNIT, tmp_path)
    answer = subprocess.run([alone, "run", "-n1", "true"], capture_output=True, timeout=PATIENCE)
    assert answer.returncode == 70
    assert b"reknit-exec" in answer.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_run(start_job, number):
    job = start_job(2, SLEEP_WITH_A_CHILD)
    job.wait_for("child", 2)
    job.signal_worker(1, signal.SIGSTOP)
    job.process.send_signal(number)
    assert job.wait() == (-number if number == signal.SIGKILL else 128 + number)
    pids = [event["pid"] for event in job.events() if "pid" in event]
    assert len(pids) == 4
    poll_until(lambda: not any(map(procfs.is_alive, pids)), "every process to end")
    assert not job.directory.exists()


def test_a_trainer_that_ignores_sigterm_is_killed(start_job):
    job = start_job(1, ["sh", "-c", "trap '' TERM; echo deaf; exec sleep 600"])
    job.wait_for_text("deaf")
    job.process.terminate()
    assert job.wait() == 128 + signal.SIGTERM


def test_the_temporary_directory_is_private_and_removed(tmp_path):
    script = 'stat -c mode=%a "$REKNIT_DIR/.."'
    answer = reknit("run", "-n", 1, "sh", "-c", script, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert set(answer.stdout.split()) == {"mode=700"}  # it is run again, as it never joins
    assert str(tmp_path) in answer.stderr
    assert not list(tmp_path.iterdir())


def test_a_directory_in_use_is_refused_and_left_alone(training):
    run = training(2)
    job = run.start_held_at("step-4")
    answer = reknit("run", "-n", 2, "--dir", job.directory, "--", "true")
    assert answer.returncode == 2
    assert "another job" in answer.stderr
    job.kill_workers(1)
    run.finish(restarted=[1])


def test_the_users_own_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert reknit("run", "-n", 1, "--dir", tmp_path, "--", "no-such-trainer").returncode == 70
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_idle_job_uses_next_to_no_cpu(training):
    run = training(3)
    gate = run.gate(0, "step-4")
    job = run.start()
    gate.reached()
    pids = [job.process.pid, *(event["pid"] for event in job.events() if "pid" in event)]
    before = sum(map(procfs.cpu_seconds, set(pids)))
    time.sleep(3)
    assert sum(map(procfs.cpu_seconds, set(pids))) - before < 0.2
    run.finish()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_only_sigterm_gives_notice_and_trainers_get_sigterm_either_way(training, number):
    run = training(2)
    for worker in range(2):
        run.tell(worker, "exit-0-on-sigterm")
    job = run.start_held_at("step-4")
    job.process.send_signal(number)
    assert job.wait() == 128 + number
    assert len(job.events("preemption_notice")) == (2 if number == signal.SIGTERM else 0)
    assert len(job.events("trainer_exits_0")) == 2
    assert len(job.events("trainer_started")) == 2


def test_a_trainer_that_outlives_its_preempted_sidecar_is_killed(start_job):
    job = start_job(1, ["sh", "-c", "trap '' TERM; echo deaf; exec sleep 600"])
    job.wait_for_text("deaf")
    job.give_notice(0)
    assert job.wait_for("worker_ended")["code"] == 128 + signal.SIGKILL
    job.wait_for("worker_started", 2)
