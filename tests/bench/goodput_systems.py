"""The jobs whose goodput is compared, each with a way to lose a worker and to be ready again."""

import json
import os
import signal
import time

from launch import ENV, HERE, PYTHON, TOOLS, ports, reknit_job, scratch, watched
from support.harness import PATIENCE, EventLog

RANKS = 2
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
LIGHTHOUSE = """
import sys, time, torchft.coordination as torchft
server = torchft.LighthouseServer(
    sys.argv[1], 1, join_timeout_ms=60000, quorum_tick_ms=10, heartbeat_timeout_ms=400)
print("listening", flush=True)
time.sleep(10**6)
"""


class System:
    """Starts a job that lasts as long as `stack`. turns.py is the other side of `allow`."""

    log: EventLog

    def __init__(self, stack, model, script):
        self.stack, self.model, self.script = stack, model, script
        self.folder = stack.enter_context(scratch("/dev/shm"))
        self.env = {"TURN": str(self.folder / "turn")}
        self.turn = {"until": 0, "begins": 0, "running": False, "first_steps": [], "pids": []}
        self.tell()
        self.start()

    def command(self, system):
        if self.script == "Trainer":
            return [HERE / "goodput_hf_trainer.py", self.model, self.folder / "output"]
        return [HERE / "goodput_trainer.py", system, self.model, self.folder]

    def tell(self, **changes):
        self.turn |= changes
        (self.folder / "draft").write_text(json.dumps(self.turn))
        (self.folder / "draft").rename(self.env["TURN"])

    def allow(self, steps, delay=0):
        """Returns when they begin. The delay lets the ranks, which poll, all begin then."""
        first, begins = self.turn["until"], time.monotonic() + delay
        firsts = [*self.turn["first_steps"], first]
        self.tell(until=first + steps, begins=begins, running=True, first_steps=firsts)
        return begins

    def wait_for_steps(self):
        """Returns each rank's `reached` event."""
        step = self.turn["until"]
        return [self.log.wait_for("reached", step=step, rank=rank) for rank in range(RANKS)]

    def rest(self):
        """Ends a turn, and returns once the job is ready for another fault."""
        self.tell(running=False)

    def check(self, faults):
        pass


class Torchrun(System):
    """One agent, which restarts sooner than two. A spare agent would not help: every worker is
    started again anyway. It recovers only if the workers do not share the agent's store."""

    system = "torchrun"

    def start(self):
        flags = [f"--nproc-per-node={RANKS}", "--max-restarts=99", "--monitor-interval=0.02"]
        flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{ports()}"]
        env = ENV | self.env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        self.log = self.stack.enter_context(watched(EventLog()))
        agent = self.log.spawn([*TORCHRUN, *flags, *self.command(self.system)], env)
        self.stack.callback(agent.wait, PATIENCE)
        self.stack.callback(agent.terminate)  # its workers are not in its process group

    def kill(self, reached):
        os.kill(reached["pid"], signal.SIGKILL)


class Stock(Torchrun):
    system = "stock"


class Torchft(System):
    def start(self):
        address = f"127.0.0.1:{ports()}"
        self.env |= ENV | {"TORCHFT_LIGHTHOUSE": f"http://{address}", "RUST_LOG": "warn"}
        self.env["PYTHONPATH"] = str(TOOLS / "torchft")
        self.log = self.stack.enter_context(watched(EventLog()))
        self.log.spawn([PYTHON, "-c", LIGHTHOUSE, address], self.env)
        self.pids = []
        for _ in range(RANKS + 1):
            self.start_spare()
        self.log.wait_for_text("listening")
        self.rest()
        self.tell(pids=self.pids[:RANKS])

    def start_spare(self):
        self.pids.append(self.log.spawn([PYTHON, *self.command("torchft")], self.env).pid)

    def kill(self, reached):
        os.kill(reached["pid"], signal.SIGKILL)
        self.tell(pids=[self.pids[-1] if p == reached["pid"] else p for p in self.turn["pids"]])
        self.start_spare()

    def rest(self):
        super().rest()
        self.log.wait_for("started", len(self.pids))


class Reknit(System):
    def start(self):
        launcher = [*TORCHRUN, f"--nnodes={RANKS}"] if self.script == "Trainer" else [PYTHON]
        command = ["env", f"TURN={self.env['TURN']}", *launcher, *self.command("reknit")]
        self.log = self.stack.enter_context(reknit_job(RANKS, command, spares=1))
        self.faults = 0

    def kill(self, reached):
        self.faults += 1
        self.log.kill_workers(self.workers[reached["rank"]])

    def notice(self, reached):
        self.faults += 1
        self.log.give_notice(self.workers[reached["rank"]])

    def rest(self):
        super().rest()
        self.log.wait_for("worker_started", RANKS + 1 + self.faults)
        pods = [slot["pod"] for slot in self.log.status()["slots"]]
        self.workers = [int(pod.removeprefix("worker-")) for pod in pods]
        self.log.wait_for_spares(*set(range(RANKS + 1)) - set(self.workers))

    def check(self, faults):
        assert self.log.events("state_kept", mode="live") and not self.log.events("rolled_back")
        assert len(self.log.events("state_borrowed")) == len(faults)
        losses = {event["epoch"] for event in self.log.events("peer_lost")}
        assert len(losses) == faults.count("kill"), "a notice must end in a hand-over"
