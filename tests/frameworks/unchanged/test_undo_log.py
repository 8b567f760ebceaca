"""The undo log, without a job: it loses no data, and a script with no fault does not notice it."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from reknit._launch import reports, warm
from reknit.integrations.runs import file_calls, repeated_appends, undo_log
from reknit.integrations.runs.file_changes import Appends, FileChanges
from reknit.integrations.runs.file_record import Recorder, Replayer

LARGE = b"w" * (undo_log.SMALL + 1)


@pytest.fixture(autouse=True)
def pod(monkeypatch, tmp_path_factory):
    def fail_job(reason):
        raise SystemExit(reason)

    monkeypatch.setattr(reports, "fail_job", fail_job)
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("pod")))
    monkeypatch.setattr(undo_log, "MOST_BYTES", undo_log.SMALL)  # so LARGE cannot be copied


@pytest.fixture
def output(tmp_path):
    (tmp_path / "output").mkdir()
    return tmp_path / "output"


@pytest.fixture
def volume(output, monkeypatch):
    """An output folder that is a volume's root, and so has the log in it."""
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == output)
    return output


def process(output, rank=0, name=".reknit-1"):
    session = SimpleNamespace(started=0, addressed_calls=0)
    changes = FileChanges(SimpleNamespace(rank=rank, _session=session, replaying=False))
    changes.begin(str(output), name)
    return changes


def trained(output, rank=0):
    changes = process(output, rank)
    changes.before_checkpoint(ends_steps=True)
    return changes


def restarted(lost, output=None, *, is_new_job=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warm, "woken_at", time.time_ns())
        changes = process(output or lost.kept.output, lost._world.rank, ".reknit-2")
    vars(changes.kept).update(vars(lost.kept))
    changes.undo(is_new_job=is_new_job)
    return changes


def old_file(path, contents):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(contents)
    os.utime(path, (time.time() - 60,) * 2)
    return path


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_new_job", [False, True])
def test_the_only_copy_of_a_model_is_not_taken_back(output, is_new_job):
    model, lost = old_file(output / "checkpoint" / "model", LARGE), trained(output)
    with file_calls.handled_by(lost):
        shutil.copyfile(model, output / "final")
        shutil.rmtree(model.parent)
    failure = pytest.raises(SystemExit, match=f"needs {model} as it was")
    with contextlib.nullcontext() if is_new_job else failure:
        restarted(lost, is_new_job=is_new_job)
    assert files_in(output) == {output / "final": LARGE}


def test_a_folder_comes_back_whole_or_not_at_all(output):
    model = old_file(output / "checkpoint" / "model", LARGE)
    old_file(output / "checkpoint" / "config", b"{}")
    notes, lost = old_file(output / "small" / "notes", b"notes"), trained(output)
    with file_calls.handled_by(lost):
        with open(output / "final", "wb") as file:
            subprocess.run(["cat", model], stdout=file, check=True)
        shutil.rmtree(model.parent)
        shutil.rmtree(notes.parent)
    successor = restarted(lost)
    assert files_in(output) == {output / "final": LARGE, notes: b"notes"}
    with file_calls.handled_by(successor):
        assert not model.parent.exists()
        shutil.rmtree(model.parent)


def test_a_new_job_with_another_folder_leaves_the_old_jobs_alone(output, tmp_path):
    old = trained(output)
    with file_calls.handled_by(old):
        (output / "final").write_bytes(LARGE)
        append(output / "results", "line\n")
    files = files_in(tmp_path)
    new = restarted(old, tmp_path / "second", is_new_job=True)
    assert files_in(tmp_path) == files
    vars(new.kept).update(vars(old.kept))  # the checkpoint is restored once more
    new.before_checkpoint(ends_steps=True)
    assert (new.kept.output, new.log.folder.name) == (str(tmp_path / "second"), ".reknit-2")


@pytest.mark.parametrize("call", ["rmdir", "remove"])
def test_a_removal_that_fails_takes_nothing_back(output, call):
    results, lost = old_file(output / "results", b"old"), trained(output)
    with file_calls.handled_by(lost), contextlib.suppress(OSError):
        getattr(os, call)(output)
    results.write_text("another job's")
    restarted(lost)
    assert results.read_text() == "another job's"


def test_a_rename_that_fails_takes_nothing_back(output):
    backup, lost = old_file(output / "backup", LARGE), trained(output)
    with file_calls.handled_by(lost), pytest.raises(FileNotFoundError):
        os.replace(output / "missing", backup)
    restarted(lost)
    assert files_in(output) == {backup: LARGE}


def test_what_others_put_in_a_removed_folders_place_stays(output):
    first, second = old_file(output / "first", b"1"), old_file(output / "second", b"2")
    notes = old_file(output / "best" / "notes", b"old")
    (link := output / "best" / "link").symlink_to(first)
    lost = trained(output)
    with file_calls.handled_by(lost):
        shutil.rmtree(link.parent)
        link.parent.mkdir()
        link.symlink_to(second)
    notes.write_text("another job's")
    restarted(lost)
    assert (second.read_text(), notes.read_text()) == ("2", "another job's")


def test_a_link_can_be_replaced_again(output):
    def point_to(name):
        os.symlink(name, output / "new")
        os.replace(output / "new", output / "latest")

    first, second = old_file(output / "first", b"1"), old_file(output / "second", b"2")
    point_to(first)
    lost = trained(output)
    with file_calls.handled_by(lost):
        point_to(second)
    with file_calls.handled_by(restarted(lost)):
        point_to(second)
    assert (first.read_text(), (output / "latest").read_text()) == ("1", "2")


def test_an_append_that_was_never_made_cuts_no_earlier_line(output):
    results, lost = old_file(output / "results", b"done\n"), trained(output)
    with file_calls.handled_by(lost):
        append(results, "done\n")
    os.truncate(results, 5)  # as if it was lost between the entry and the write
    append(results, "other\n")
    restarted(lost)
    assert results.read_text() == "done\nother\n"


def append_in_a_thread(changes, path, *texts):
    with file_calls.appends_handled_by(Appends(changes)), ThreadPoolExecutor(1) as thread:
        for text in texts:
            thread.submit(append, path, text).result()


@pytest.mark.parametrize(
    ("before", "after", "whole"),
    [
        ("a b", "", "a b"),  # as a monitor's, they are not made again
        ("a b", "a b c", "a b c"),
        ("late a b", "a b c", "late a b c"),  # the first is of a step before the checkpoint
        ("a b", "a,b,c", "a b c"),
        ("{ 12:00", "{ 12:01", "{ 12:00 { 12:01"),
        ("21", "1", "21 1"),
        ("a", "a a", "a a"),
    ],
)
def test_another_threads_lines_stay_and_are_not_repeated(output, before, after, whole):
    def writes(text):
        return [each.replace(",", "\n") + "\n" for each in text.split()]

    lost = trained(output)
    append_in_a_thread(lost, output / "results", *writes(before))
    append_in_a_thread(restarted(lost), output / "results", *writes(after))
    assert (output / "results").read_text().split() == whole.split()


@pytest.mark.parametrize("way", ["emptied", "removed", "put back"])
def test_a_threads_lines_are_written_again_to_a_file_that_has_lost_them(output, way):
    results = old_file(output / "results", b"old\n")

    def predict(changes, *, is_whole):
        with file_calls.handled_by(changes):
            if way == "emptied":
                results.write_text("old\n")
            elif way == "removed":
                results.unlink()
                append(results, "old\n")
        append_in_a_thread(changes, results, "a\n", "b\n", *["c\n"] * is_whole)

    lost = trained(output)
    if way == "put back":
        with file_calls.handled_by(lost):
            file = results.open("w")
        os.write(file.fileno(), b"old\n")
    predict(lost, is_whole=False)
    predict(restarted(lost), is_whole=True)
    assert results.read_text().split() == ["old", "a", "b", "c"]


def test_a_threads_line_of_a_later_step_is_no_repeat(output):
    lost = trained(output)
    append_in_a_thread(lost, output / "results", "done\n")
    successor = restarted(lost)
    for _ in range(2):
        successor.before_checkpoint(ends_steps=False)
    append_in_a_thread(successor, output / "results", "done\n")
    assert (output / "results").read_text() == "done\n" * 2


@pytest.mark.parametrize(
    ("found", "again", "is_new_job", "added"),
    [
        ("head 0 seed 1", "head seed", False, ""),
        ("head 12:00 1", "head 12:01", False, "head 12:01"),
        ("21", "1", False, "1"),
        ("", "head head", False, "head head"),  # as on a new pod's disk
        ("head 1", "head", True, "head"),
    ],
)
def test_set_ups_lines_go_only_if_the_file_had_them(
    output, monkeypatch, found, again, is_new_job, added
):
    lost, results = trained(output), output / "results"
    append(results, "".join(f"{line}\n" for line in found.split()))
    with file_calls.handled_by(lost):
        append(results, "repeated step\n")
    monkeypatch.setattr(repeated_appends, "in_set_up", set_up := repeated_appends.SetUpAppends())
    set_up.start()
    for line in again.split():
        append(results, f"{line}\n")
    set_up.stop()
    restarted(lost, is_new_job=is_new_job)
    assert results.read_text().split() == f"{found} {added}".split()


def test_the_log_stops_growing_and_still_takes_back_recent_steps(output, monkeypatch):
    monkeypatch.setattr(undo_log, "_LONGEST", 20_000)
    report, lost, kept = old_file(output / "report", b"old"), trained(output), []
    with file_calls.handled_by(lost):
        report.write_text("new")
        for step in range(500):
            kept.append(dict(vars(lost.kept)))
            append(output / "results", f"{step}\n")
            lost.before_checkpoint(ends_steps=False)
            lost.pass_checkpoint()
    (log,) = lost.log.folder.iterdir()  # and no copy
    assert log.stat().st_size <= 20_000
    vars(lost.kept).update(kept[490])
    with file_calls.handled_by(restarted(lost)):
        assert (output / "results").read_text().split() == [*map(str, range(490))]
    vars(lost.kept).update(kept[0], time=0)
    with file_calls.handled_by(restarted(lost)), pytest.raises(SystemExit, match="has changed"):
        report.read_text()


def test_a_log_that_has_dropped_a_removal_removes_no_later_file(output, monkeypatch):
    monkeypatch.setattr(undo_log, "_LONGEST", 2_000)
    source, lost = old_file(output / "source", LARGE), trained(output)
    first = dict(vars(lost.kept))
    with file_calls.handled_by(lost):
        source.unlink()
        for step in range(50):
            append(output / "results", f"{step}\n")
            lost.before_checkpoint(ends_steps=False)
            lost.pass_checkpoint()
        (output / "converted").write_bytes(LARGE)
    vars(lost.kept).update(first)
    restarted(lost)
    assert (output / "converted").exists()


def test_a_restarted_rank_reads_each_entry_once(output, monkeypatch):
    def write_files(changes):
        with file_calls.handled_by(changes):
            for number in range(200):
                (output / f"{changes._world.rank}-{number}").write_text("sample")

    ranks = [trained(output, rank) for rank in (0, 1)]
    for each in ranks:
        write_files(each)
    monkeypatch.setattr(json, "loads", loads := mock.Mock(wraps=json.loads))
    write_files(successor := restarted(ranks[0]))
    lines = sum(len(each.read_text().split("\n")) for each in successor.log.folder.iterdir())
    assert loads.call_count <= lines
    assert len(successor.log.entries_under(str(output / "1-7"))) == 2


def test_ranks_cut_their_lines_out_of_one_file_in_turn(output, monkeypatch):
    results, ranks = old_file(output / "results", b"old\n"), [trained(output, n) for n in (0, 1)]
    for rank in (0, 1, 0, 1):
        with file_calls.handled_by(ranks[rank]):
            append(results, f"rank {rank}\n")
    append(results, "other\n")
    waits, flock = threading.Event(), fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: (waits.set(), flock(*arguments)))
    with open(results) as held:
        flock(held, fcntl.LOCK_EX)
        (cutting := threading.Thread(target=restarted, args=[ranks[0]])).start()
        assert waits.wait(60)
        assert results.read_text().count("rank 0") == 2
    cutting.join()
    restarted(ranks[1])
    assert results.read_text() == "old\nother\n"


def test_a_shared_cache_of_models_is_left_alone(output, tmp_path):
    (cache := tmp_path / "models--gpt2").mkdir()
    lost = trained(output)
    with file_calls.handled_by(lost):
        append(cache / "blob.incomplete", "weights")
        os.rename(cache / "blob.incomplete", cache / "blob")
    restarted(lost)
    assert files_in(cache) == {cache / "blob": b"weights"}


def test_a_secret_from_another_disk_stays_off_the_volume(volume):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as private:
        token, lost = old_file(Path(private, "token"), b"old-secret"), trained(volume)
        with file_calls.handled_by(lost):
            token.write_text("new-secret")
            append(token, "appended-secret")
        for contents in files_in(volume).values():
            assert b"secret" not in contents
            assert b"secret".hex().encode() not in contents
        restarted(lost)
        assert token.read_text() == "old-secret"
    assert [os.stat(each).st_mode & 0o077 for each in lost.close()] == [0, 0]


def test_other_programs_do_not_see_the_log_in_the_output_folder(output):
    with file_calls.handled_by(trained(output)):
        append(output / "results", "line\n")
    assert os.listdir(output) == ["results"]


def test_push_to_hub_passes_over_the_log():
    from huggingface_hub import utils
    from reknit.integrations import huggingface

    huggingface.keep_undo_log_off_the_hub()
    paths = [".reknit-1/0.log", "config.json"]
    assert [*utils.filter_repo_objects(paths, ignore_patterns=utils.DEFAULT_IGNORE_PATTERNS)] == [
        "config.json"
    ]


def test_a_listing_that_hides_the_log_tells_links_from_folders(volume, tmp_path):
    (volume / "data").symlink_to(tmp_path)
    os.mkfifo(volume / "pipe")

    def kinds():
        return {
            (each.name, follows): (
                each.is_dir(follow_symlinks=follows),
                each.is_file(follow_symlinks=follows),
            )
            for each in os.scandir(volume)
            for follows in (False, True)
        }

    expected = kinds()
    with file_calls.handled_by(trained(volume)):
        assert kinds() == expected


@pytest.mark.parametrize(("module", "call"), [(shutil, "rmtree"), (os, "rmdir")])
def test_the_log_outlasts_the_folder_that_it_was_in(volume, module, call):
    changes = trained(volume)
    with file_calls.handled_by(changes):
        getattr(module, call)(volume)
        os.mkdir(volume)
    assert changes.log.exists


def test_the_log_does_not_bring_back_a_folder_that_a_child_has_removed(volume):
    with file_calls.handled_by(trained(volume)):
        subprocess.run(["rm", "-r", volume], check=True)
        os.mkdir(volume)
    assert not os.listdir(volume)


def test_a_copy_that_fills_the_disk_is_removed(output, monkeypatch):
    def fill(_, target):
        Path(target).write_text("part")
        raise OSError(errno.ENOSPC, "full")

    results, changes = old_file(output / "results", b"old"), trained(output)
    monkeypatch.setattr(shutil, "copy2", fill)
    with file_calls.handled_by(changes):
        results.write_text("new")
    assert os.listdir(changes.log.folder) == ["0.log"]


@pytest.mark.parametrize("trouble", ["slow", "cannot append"])
def test_a_log_that_cannot_keep_up_counts_as_lost(output, monkeypatch, trouble):
    def open_on_a_bucket(*arguments):
        clock.append(1)
        if trouble == "cannot append":
            raise PermissionError
        return open(*arguments)

    clock = []
    with monkeypatch.context() as patch:
        patch.setattr(undo_log, "time", SimpleNamespace(monotonic=clock.__len__), raising=False)
        lost = trained(output)
        patch.setattr(undo_log, "open", open_on_a_bucket, raising=False)
        with file_calls.handled_by(lost):
            for _ in range(100):
                append(output / "results", "line\n")
    assert len(clock) < 10
    assert not lost.log.exists
    assert (output / "results").read_text() == "line\n" * 100


def test_an_input_that_has_changed_since_it_was_read_between_trainings_is_named(output):
    settings, rows = old_file(output / "settings", b"first"), old_file(output / "rows", b"rows")
    recorder = Recorder(lost := trained(output), time.time_ns(), room=0)
    with file_calls.handled_by(recorder):
        assert settings.read_bytes() + rows.read_bytes() == b"firstrows"
    world = mock.Mock(size=1, allgather_object=lambda own: [own], **{"_lending.memory": 0})
    record = recorder.finish(world)
    old_file(settings, b"later")
    old_file(rows, b"rows")  # as on another pod's disk
    with mock.patch.object(warm, "woken_at", time.time_ns()):
        replayer = Replayer(restarted(lost))
    replayer.follow(record)
    with contextlib.closing(replayer), file_calls.handled_by(replayer):
        assert rows.read_bytes() == b"rows"
        with pytest.raises(SystemExit, match=f"needs {settings} as the script read it"):
            settings.read_bytes()
