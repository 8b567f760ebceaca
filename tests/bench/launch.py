"""Starts a job of Reknit's or of a peer's, and shows its last output if anything goes wrong."""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

from support.harness import BUILD, PATIENCE, EventLog, Job

HERE = Path(__file__).parent
PROGRAMS = BUILD / "bench"
TOOLS = BUILD / "tools"
PYTHON = TOOLS / "frameworks/bin/python"

# The ranks share the cores, so a pool of threads in each would only get in the way.
ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

# Below the ephemeral ports, in a network that is this run's own.
_ports = itertools.count(10000, 16)


def ports():
    """The first of 16 that no earlier job has used."""
    return next(_ports)


@contextlib.contextmanager
def watched(event_log):
    try:
        yield event_log
    except Exception:
        print(*event_log.lines[-30:], sep="\n", file=sys.stderr)
        raise
    finally:
        event_log.close()


@contextlib.contextmanager
def scratch(parent=None):
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        yield Path(directory)


@contextlib.contextmanager
def reknit_job(ranks, command, **flags):
    with (
        scratch() as directory,
        watched(Job(directory / "run", ranks, command, ENV, **flags)) as job,
    ):
        yield job


def check_undisturbed(event_log):
    for event in ("peer_lost", "trainer_lost", "rolled_back"):
        assert not event_log.events(event), f"a run with no faults logged {event}"


def finish(event_log, processes):
    event_log.wait_for_silence()
    assert all(process.wait(PATIENCE) == 0 for process in processes), "a process failed"


def run_reknit(ranks, command, **flags):
    with reknit_job(ranks, command, **flags) as job:
        job.finish()
        check_undisturbed(job)
    return job


def run_peer(ranks, command, hosts=None):
    """A process for each rank, with the variables that torchrun would set. `hosts` are those of
    namespaces.py; without them all ranks are on loopback."""
    addresses = [host.address for host in hosts] if hosts else ["127.0.0.1"] * ranks
    env = ENV | {"WORLD_SIZE": str(ranks), "MASTER_ADDR": addresses[0], "MASTER_PORT": str(ports())}
    with watched(EventLog()) as event_log:
        processes = []
        for rank, address in enumerate(addresses):
            own = {
                "RANK": str(rank),
                "OWN_HOST": address,
                "NEXT_HOST": addresses[(rank + 1) % ranks],
            }
            if hosts:
                own["GLOO_SOCKET_IFNAME"] = hosts[rank].device
            wrapper = hosts[rank].wrapper if hosts else []
            processes.append(event_log.spawn([*wrapper, *command], env | own))
        finish(event_log, processes)
    return event_log


def run_mpi(ranks, command, **settings):
    """Open MPI itself binds ranks to cores where there are enough, and else makes them yield."""
    settings |= {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": "lo"}
    settings |= {"oob_tcp_if_include": "lo", "plm": "isolated"}
    env = {f"OMPI_MCA_{name}": str(value) for name, value in settings.items()}
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--use-hwthread-cpus"]
    with watched(EventLog()) as event_log:
        finish(event_log, [event_log.spawn([*mpirun, "-n", ranks, *command], env)])
    return event_log


def agreed_result(event_log, ranks):
    """Rank 0's `trained` event, once all ranks are seen to have the same model."""
    results = event_log.events("trained")
    assert len(results) == ranks and len({result["model"] for result in results}) == 1, results
    return event_log.events("trained", rank=0)[0]
