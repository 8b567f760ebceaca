"""`make demo`: trains a classifier twice, kills a worker the second time, and compares models."""

import os
import re
import signal
import sys
import tempfile

from support.harness import ROOT, Job, parse_event

WORKERS, VICTIM = 4, 2
STEPS, KILL_AT_STEP = 300, 120
EXAMPLE = ROOT / "docs" / "examples" / "digits.py"
RECOVERY = ["peer_lost", "ring_paused", "peer_admitted", "replay_done", "ring_resumed"]
SHOWN = ["ring_formed", *RECOVERY, "job_finished", "job_failed", "run_failed"]


def heading(text):
    print(f"\n== {text}", flush=True)


def narrate(job):
    """Prints and yields the trainers' lines. Every sidecar logs an event; one is shown."""
    unshown = set(SHOWN)
    for line in job.follow():
        event = parse_event(line)
        if not event:
            print(f"   {line}", flush=True)
            yield line
        elif event["event"] in unshown:
            unshown.remove(event["event"])
            print(f" * {event['event']}: {event['message']}", flush=True)


def train(disturbed):
    """Returns the job, once it has finished."""
    delay = 0.02 if disturbed else 0
    command = [sys.executable, "-u", EXAMPLE, "--steps", STEPS, "--step-delay", delay]
    with tempfile.TemporaryDirectory() as directory:
        job = Job(directory, WORKERS, command)
        try:
            for line in narrate(job):
                step = re.match(r"step +(\d+)", line)
                if disturbed and step and int(step[1]) >= KILL_AT_STEP:
                    heading(f"SIGKILL to worker-{VICTIM}: its trainer, its sidecar and its journal")
                    os.killpg(job.group(VICTIM), signal.SIGKILL)
                    disturbed = False
            code = job.wait()
        finally:
            job.close()
    if code != 0:
        sys.exit(f"reknit run exited with {code}")
    return job


def model_hashes(job):
    return set(re.findall(r"model sha256 ([0-9a-f]{64})", job.output))


def main():
    heading(f"Training on {WORKERS} workers, undisturbed")
    expected = model_hashes(train(disturbed=False))
    heading("Training again, slowly enough to watch")
    job = train(disturbed=True)
    actual = model_hashes(job)

    heading("Result")
    print("   undisturbed:", *expected)
    print("   recovered:  ", *actual)
    if missing := [name for name in RECOVERY if not job.events(name)]:
        sys.exit(f"The recovery did not happen: there was no {', '.join(missing)}.")
    survivors = set(range(WORKERS)) - {VICTIM}
    if job.events("trainer_lost") or any(job.lives(worker) > 1 for worker in survivors):
        sys.exit("A survivor was restarted.")
    if len(expected) != 1 or actual != expected:
        sys.exit("The models differ.")
    print(f"   The models are identical, and the other {len(survivors)} workers never restarted.")


if __name__ == "__main__":
    main()
