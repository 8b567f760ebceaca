"""Calls that several threads wait for. `make test-tsan` runs this under ThreadSanitizer."""

from support.controls import wait_at
from support.harness import BUILD


def test_threads_wait_through_the_loss_of_a_trainer_and_of_a_worker(training):
    run = training(3)
    run.controls.trainer = BUILD / "tests" / "threaded_trainer"
    faults = [
        (
            victim,
            lost,
            [run.gate(w, f"{'' if w == victim else 'in-'}step-{step}") for w in range(3)],
        )
        for step, victim, lost in [(1, 0, "trainer"), (3, 2, "worker")]
    ]
    job = run.start()
    for victim, lost, gates in faults:
        wait_at(gates)
        run.kill(victim, lost)
        for gate in gates:
            gate.open()
    job.finish()
    assert len(job.events("trainer_done")) == 3 and not job.events("trainer_corrupt")
    assert [len(run.trainers(worker)) for worker in range(3)] == [2, 1, 2]
