"""Calls on device buffers, the choice of their transport, and their errors."""

import shutil
import signal

import pytest
from libraries import DOUBLES


def finish(job, ranks):
    job.finish()
    assert len(job.events("trainer_result")) == len(job.events("trainer_started")) == ranks


@pytest.mark.parametrize(
    ("flags", "by_nccl"),
    [
        ({}, True),
        ({"transport": " NCCL", "processes": 2}, True),
        ({"transport": "staged"}, False),
        ({"verify_replay": True}, False),
    ],
)
def test_every_call_gives_the_right_result(bench, flags, by_nccl):
    workers = 2 if "processes" in flags else 3
    job = bench.start("every_call", workers, **flags)
    finish(job, workers * flags.get("processes", 1))
    assert len(job.events("nccl_ready", members="world")) == by_nccl * workers
    assert len(job.events("nccl_ready", members="0,2")) == by_nccl * 2


@pytest.mark.parametrize("transport", ["nccl", "staged"])
def test_calls_follow_their_stream_and_keep_their_order(bench, transport):
    finish(bench.start("in_order", 2, transport=transport), 2)


@pytest.mark.doubles
def test_a_tensor_that_names_no_stream_follows_torchs_current_one(bench):
    finish(bench.start("with_torchs_stream", 2), 2)


def test_the_average_of_one_rank_is_whole(bench):
    finish(bench.start("averages_alone", 1), 1)


def test_any_thread_may_make_a_call(bench):
    finish(bench.start("from_new_threads", 1), 1)


def test_a_capture_refuses_calls_and_is_not_spoilt_by_one_in_flight(bench):
    finish(bench.start("with_a_capture", 2), 2)


@pytest.mark.parametrize("end", ["block", "finalize"])
def test_nccl_has_ended_when_a_trainer_exits(bench, end):
    finish(bench.start("one_call", 2, {"END": end}), 2)


@pytest.mark.thorough
@pytest.mark.parametrize("attempt", range(5))
def test_ten_more_clean_exits(bench, attempt):
    for number, workers in enumerate([2, 2, 3, 3]):
        end = ["block", "finalize"][(attempt + number) % 2]
        finish(bench.start("one_call", workers, {"END": end}), workers)


def test_a_group_takes_what_messages_allow_and_nccl_does_not(bench):
    finish(bench.start("out_of_step", 2), 2)


@pytest.mark.thorough
def test_groups_beyond_the_limit_are_staged(bench):
    job = bench.start("many_groups", 2)
    finish(job, 2)
    assert len(job.events("nccl_ready", slot=0)) == 32


@pytest.mark.parametrize(
    ("trainer", "texts"),
    [
        ("differing_calls", ["allreduce(float32[4]", "allreduce(float32[5]"]),
        ("barrier_and_allreduce", ["barrier(", "allreduce(float32[4]"]),
        ("waiting_in_a_circle", ["wait for each other in a circle"]),
    ],
)
def test_members_that_disagree_fail_the_job(bench, trainer, texts):
    reason = bench.start(trainer, 2).failure()
    assert all(text in reason for text in ["the ranks disagree", *texts])


def test_bad_arguments_are_refused_and_leave_the_world_usable(bench):
    finish(bench.start("bad_arguments", 2), 2)


@pytest.mark.parametrize(
    ("trainer", "workers", "processes"), [("mixed", 2, 1), ("mixed", 1, 2), ("mixed_blocks", 2, 1)]
)
def test_ranks_that_differ_in_their_kind_of_memory_are_named(bench, trainer, workers, processes):
    reason = bench.start(trainer, workers, processes=processes).failure()
    assert "rank 1 passed device memory, and rank 0 host memory" in reason


@pytest.mark.doubles
def test_a_worker_without_nccl_is_named_and_its_calls_are_staged(bench):
    bench.set("worker-1.old-nccl")
    job = bench.start("every_call", 3)
    finish(job, 3)
    assert [event["peer"] for event in job.events("nccl_missing")] == ["worker-1"] * 3
    assert [event["members"] for event in job.events("nccl_ready")] == ["0,2"] * 2


@pytest.mark.doubles
def test_a_worker_without_the_nccl_that_is_required_fails_the_job_at_init(bench):
    bench.set("worker-1.old-nccl")
    reason = bench.start("train", 2, transport="nccl").failure()
    assert "rank 1 (worker-1): the transport setting is nccl" in reason
    assert "NCCL 2.25.1 is too old" in reason


@pytest.mark.doubles
def test_the_nccl_that_the_process_has_loaded_is_used(bench, tmp_path):
    shutil.copy(DOUBLES / "libcuda.so.1", tmp_path)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "PRELOADED_NCCL": str(DOUBLES / "libnccl.so.2")}
    job = bench.start("train", 2, env | {"REKNIT_NCCL_LIBRARY": ""})
    finish(job, 2)
    assert job.events("double_finished")


@pytest.mark.doubles
def test_running_out_of_device_memory_names_the_size(bench):
    job = bench.start("train", 1, {"DOUBLE_DEVICE_BYTES": "400000"})
    job.wait_for_text("GPU 0 is out of memory: NCCL runs out of place, so 273")


@pytest.mark.doubles
@pytest.mark.parametrize(
    ("function", "text"),
    [
        ("cuEventRecord", "CUDA's cuEventRecord failed: unspecified launch failure (719)"),
        ("cuStreamQuery", "CUDA's queued work failed: unspecified launch failure (719)"),
    ],
)
def test_an_error_of_cuda_ends_the_trainer_with_its_text(bench, function, text):
    job = bench.start("train", 1, {"DOUBLE_CUDA_FAILS": f"{function}:3"})
    job.wait_for_text(text)
    job.wait_for("trainer_lost")


@pytest.mark.doubles
def test_the_host_cannot_read_the_doubles_device_memory(bench):
    assert f"by signal {signal.SIGSEGV:d}" in bench.start("host_reads_device", 1).failure()
