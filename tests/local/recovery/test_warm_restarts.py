"""When a restart is warm, with a stand-in for torch that says when it is imported."""

import math
import os
import signal
import sys

import pytest
from reknit._launch import preamble
from support import procfs
from support.cgroup import MemoryLimit, cgroups
from support.harness import poll_until

TORCH = """
import os, sys, types
os.write(1, b'{"event": "imported"}\\n')
sys.modules.update({f"torch.m{n}": types.ModuleType("m") for n in range(60)})
distributed = types.SimpleNamespace(is_available=lambda: False)
default_generator = types.SimpleNamespace(seed=lambda: None)
DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES")
"""
OWN = """import os; os.write(1, b'{"event": "own_module"}\\n')"""
SCRIPT = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = "3"
import json, pickle, random, signal, sys, time, traceback
import numpy.random
{before}
import torch
import own
{after}
import reknit
from pathlib import Path

def say(event, **fields):
    os.write(1, json.dumps(dict(fields, event=event, pid=os.getpid())).encode() + b"\\n")

same = [sys.argv, sys.path, os.getcwd(), dict(os.environ), torch.DEVICES, __name__]
same += [traceback.format_stack(), sorted(os.listdir("/proc/self/fd")), os.getppid(), os.getpgrp()]
same += [Path("/proc/self", name).read_text() for name in ("comm", "oom_score_adj", "cmdline")]
same += [line for line in open("/proc/self/status") if line.startswith(("SigB", "SigI", "SigC"))]
pickle.dumps([numpy.__spec__, torch.__spec__])
signal.signal(signal.SIGUSR1, lambda *_: say("signalled"))
with reknit.init() as world:
    step = world.load_checkpoint().step
    if not os.path.exists("stuck"):
        world.checkpoint(step + 1)
    Path(f"{{os.getpid()}}.json").write_text(json.dumps(same, indent=0))
    say("began", draws=[random.random(), numpy.random.rand()])
    while not os.path.exists("end"):
        if os.path.exists("grow"):
            ballast = b"x" * (300 << 20)
            os.unlink("grow")
        time.sleep(0.02)
"""


class Run:
    def __init__(self, start_job, folder):
        self.start_job, self.folder = start_job, folder
        self.library = folder / "site-packages/torch/__init__.py"

    def start(self, command=(sys.executable, "train.py"), before="", after="", library="", **flags):
        self.library.parent.mkdir(parents=True, exist_ok=True)
        self.library.write_text(TORCH + library)
        (self.folder / "own.py").write_text(flags.pop("own", OWN))
        (self.folder / "train.py").write_text(SCRIPT.format(before=before, after=after))
        env = {"PYTHONPATH": str(self.folder / "site-packages")}
        wrapper = [*flags.pop("wrapper", ()), "env", "-C", self.folder]
        self.job = self.start_job(1, command, env=env, wrapper=wrapper, **flags)
        self.latest = self.job.wait_for("began")
        return self.job

    def crash(self):
        """Returns how the trainer was restarted."""
        count = len(self.job.events("began"))
        os.kill(self.latest["pid"], signal.SIGKILL)
        self.latest = self.job.wait_for("began", count + 1)
        return self.job.wait_for("trainer_restarted", count)["start"]

    def template(self):
        return procfs.template_of(self.latest["pid"])

    def finish(self):
        (self.folder / "end").touch()
        self.job.finish()


@pytest.fixture
def run(start_job, tmp_path):
    return Run(start_job, tmp_path)


@pytest.mark.parametrize("words", [["train.py", "a b"], ["-m", "train", "-x"]])
def test_a_warm_trainer_is_like_the_first_but_for_its_seeds(run, words):
    job = run.start([sys.executable, *words])
    (run.folder / "site-packages/__pycache__").mkdir()
    for _ in range(2):
        template = run.template()
        assert run.crash() == "warm" and run.latest["pid"] == template
    template = run.template()
    run.finish()
    lives = job.events("began")
    first, *others = ((run.folder / f"{life['pid']}.json").read_text() for life in lives)
    assert others == [first] * 2
    assert len({draw for life in lives for draw in life["draws"]}) == 6
    assert (len(job.events("imported")), len(job.events("own_module"))) == (1, 3)
    poll_until(lambda: not procfs.is_alive(template), "the template's end")


def test_a_template_ignores_signals_and_its_trainer_takes_them(run):
    job = run.start()
    template = run.template()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGRTMIN + 1):
        os.kill(template, number)
    poll_until(lambda: "ShdPnd:\t" + "0" * 16 in procfs.status(template), "it to take them")
    assert run.crash() == "warm"
    os.kill(procfs.parent(template), signal.SIGUSR1)
    job.wait_for("signalled", pid=template)
    successor = run.template()
    os.kill(procfs.parent(template), signal.SIGKILL)
    poll_until(lambda: not any(map(procfs.is_alive, (template, successor))), "both to end")


@pytest.mark.parametrize(
    "case",
    [
        {"before": "time.sleep(0)"},
        {"before": "import own"},
        {"library": "kept = open(__file__)"},
        {"library": "import _thread, time; _thread.start_new_thread(time.sleep, (600,))"},
        {"library": "import mmap; kept = mmap.mmap(-1, 1)"},
        {"command": ["sh", "-c", f"echo prepared; exec {sys.executable} train.py"]},
    ],
    ids=["statement", "module", "file", "thread", "shared-memory", "shell"],
)
def test_what_a_fork_would_not_repeat_makes_the_restart_cold(run, case):
    job = run.start(**case)
    assert run.crash() == "cold"
    run.finish()
    assert len(job.events("imported")) == 2


@pytest.mark.parametrize("change", ["script", "library", "package", "template"])
def test_a_stale_or_dead_template_costs_no_crash(run, change):
    job = run.start()
    template = run.template()
    if change == "template":
        os.kill(template, signal.SIGKILL)
    elif change == "package":
        (run.folder / "site-packages/new-1.0.dist-info").mkdir()
    else:
        with (run.library if change == "library" else run.folder / "train.py").open("a") as file:
            file.write("\nopen('changed', 'w').close()")
    assert run.crash() == "cold"
    run.finish()
    assert (run.folder / "changed").exists() == (change in ("script", "library"))
    assert len(job.events("trainer_lost")) == 1


def test_a_folder_that_an_import_made_is_made_again_after_its_exit_handler(run):
    library = "import atexit; os.mkdir('cache'); atexit.register(os.rmdir, 'cache')\n"
    job = run.start(library=library + "os.environ['CACHE'] = os.path.abspath('cache')")
    run.template()
    os.kill(run.latest["pid"], signal.SIGINT)
    job.wait_for("began", 2)
    assert (run.folder / "cache").exists()


def test_an_exit_handler_makes_no_template(run):
    """It would go on at the script's end."""
    library = run.library.parent.with_name("rich.py")
    library.parent.mkdir(parents=True)
    library.write_text("import sys; sys.modules.update({f'rich.m{n}': sys for n in range(60)})")
    first_life = "if not os.path.exists('again'):\n open('again', 'w').close()\n import atexit\n"
    first_life += " atexit.register(__import__, 'rich'); 1 / 0"
    job = run.start(after=first_life, own="")
    run.finish()
    assert [event["start"] for event in job.events("trainer_restarted")] == ["warm"]


def test_a_template_made_as_the_rank_is_read_makes_no_other(run):
    library = "import numpy; get_rng_state = lambda: numpy.zeros(1); _C = types.SimpleNamespace()\n"
    library += "from reknit._launch import lazy_imports; lazy_imports.DELAY = 0\n"
    run.library.parent.mkdir(parents=True)
    lazy = "import os, sys; sys.modules.update({f'torch.d{n}': sys for n in range(60)})\n"
    lazy += "os.register_at_fork(before=lambda: open('forked', 'w').close())\n"
    run.library.with_name("_dynamo.py").write_text(
        lazy + "open(f'{os.getpid()}.lazy', 'w').close()"
    )
    after = "from sys import modules\n" + "".join(f"modules['m{n}'] = sys\n" for n in range(60))
    run.start(library=library, after=after + "os.environ['RANK']\nimport torch._dynamo", own="")
    poll_until(lambda: (run.folder / f"{run.template()}.lazy").exists(), "the lazy import")
    assert not (run.folder / "forked").exists()


def test_a_crash_that_repeats_gets_a_cold_start(run):
    (run.folder / "stuck").touch()
    run.start()
    assert [run.crash(), run.crash()] == ["warm", "cold"]
    run.finish()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "lazy", "start", "imports"),
    [
        ("", "", "warm", ["first", "template"]),
        ("torch.get_rng_state = lambda: numpy.ones(1)", "", "warm", ["first", "second"]),
        ("", "import random; random.random()", "cold", ["first", "template", "second"]),
        ("", "import torch; torch._C._cuda_init()", "cold", ["first", "second"]),
    ],
    ids=["harmless", "patched", "draws", "gpu"],
)
def test_a_lazy_import_is_made_ahead_only_if_that_changes_nothing(
    run, script, lazy, start, imports
):
    library = "import numpy; get_rng_state = lambda: numpy.zeros(1)\n"
    library += "_C = types.SimpleNamespace(_cuda_init=lambda: None)\n"
    run.library.parent.mkdir(parents=True)
    note = "import os; print(os.getpid(), file=open('importers', 'a'), flush=True)"
    run.library.with_name("_dynamo.py").write_text(f"{lazy}\n{note}")
    run.start(library=library, after=f"{script}\nimport torch._dynamo")
    pids = {"first": run.latest["pid"], "template": run.template()}
    if start == "warm":
        procfs.await_lazy_imports(pids["first"])
    else:
        poll_until(lambda: not procfs.is_alive(pids["template"]), "the template's end")
    importers = run.folder / "importers"
    ahead = str(pids["template"]) in importers.read_text().split()
    assert run.crash() == start and ahead == ("template" in imports)
    pids["second"] = run.latest["pid"]
    assert importers.read_text().split() == [str(pids[name]) for name in imports]


def test_a_template_gives_way_when_memory_runs_short(run, request):
    if obstacle := cgroups.obstacle():
        pytest.skip(obstacle)
    limit = MemoryLimit(1300 << 20)
    request.addfinalizer(limit.remove)
    run.start(wrapper=limit.wrapper)
    template = run.template()
    (run.folder / "grow").touch()
    poll_until(lambda: not procfs.is_alive(template), "the template's end")
    assert run.crash() == "cold"
    run.finish()
    assert limit.kills() == 0


@pytest.mark.parametrize(
    "source",
    [
        "import os as o; o.environ.setdefault('A', '1')",
        "import sys, pathlib; sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent))",
        "from dataclasses import dataclass\n@dataclass\nclass A:\n  def f(self): print()",
        "try: import a\nexcept ImportError: a = None",
        "if __name__ == '__main__': print()",
    ],
)
def test_a_preamble_may_import_define_and_assign(source):
    assert preamble.end_of(source.encode(), is_main=False) == math.inf


@pytest.mark.parametrize(
    "source",
    [
        "import time\nbegan = time.time()",
        "import numpy\nnumpy.random.seed(0)",
        "from own import dataclass\n@dataclass\nclass A: pass",
        "def str(): print()\nstr()",
        "import os\ndef f(pid=os.getpid()): pass",
        "import os\nclass A:\n  pid = os.getpid()",
        "import own\nclass A(metaclass=own.M): pass",
        "import sys\nfor line in sys.stdin: pass",
        "import sys\nif __name__ == '__main__': print()",
    ],
)
def test_anything_else_ends_it(source):
    assert preamble.end_of(source.encode(), is_main=True) == 2
