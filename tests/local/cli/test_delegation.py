"""The reknit-exec that stands for a launcher. tests/frameworks starts it through real ones."""

import sys

from support.harness import PATIENCE, REKNIT_EXEC

DELEGATE = '"$REKNIT_EXEC" --delegate'


def test_sigterm_passes_the_shell_which_cannot_hide_the_code(story, tmp_path):
    trainer = "trap 'echo bye; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    command = [REKNIT_EXEC, "sh", "-c", f'{DELEGATE} sh -c "$0" | cat; echo after', trainer]
    first = story.spawn(command, {"REKNIT_DIR": str(tmp_path)})
    story.wait_for_text("ready")
    first.terminate()
    assert first.wait(PATIENCE) == 75
    story.wait_for_silence()
    assert story.lines == ["ready", "bye", "after"]


def test_a_second_launcher_is_refused(start_job):
    train = f"{DELEGATE} {sys.executable} -c 'import reknit; reknit.init().finalize()'"
    job = start_job(1, ["sh", "-c", f"{train} && {train} && echo both"])
    assert job.wait() != 0
    assert "a second launcher" in job.output and "both" not in job.lines
