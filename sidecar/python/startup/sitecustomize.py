"""Starts Reknit in a trainer's Python. reknit-exec puts this file's directory first on PYTHONPATH.

Every Python program in the container runs this, so it imports nothing of Reknit's until the program
imports a framework or has been started by a launcher.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

HERE = os.path.dirname(__file__)
FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers")
# Importing these has no effect that a restart must repeat. Any other may be the user's own.
LIBRARIES = frozenset((
    *FRAMEWORKS, "PIL", "datasets", "diffusers", "einops", "evaluate", "h5py", "huggingface_hub",
    "hydra", "jinja2", "joblib", "matplotlib", "numpy", "omegaconf", "packaging", "pandas", "peft",
    "psutil", "pyarrow", "pydantic", "regex", "reknit", "requests", "rich", "safetensors", "scipy",
    "sentencepiece", "sklearn", "tensorboard", "tiktoken", "timm", "tokenizers", "torch",
    "torchaudio", "torchdata", "torchmetrics", "torchvision", "tqdm", "trl", "typing_extensions",
    "wandb", "yaml", "click", "typer",
))  # fmt: skip


def call_reknit(what: str, function: Callable[..., object], *arguments: object) -> None:
    """A script may catch an ImportError, and would then train without protection."""
    try:
        function(*arguments)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.write(
            f"reknit: cannot {what}: {error}. Reknit needs Python 3.10 or later, with NumPy.\n"
        )
        sys.stderr.flush()
        os._exit(1)


def find_with_later_finders(
    finder: object, name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    others = [each for each in later if hasattr(each, "find_spec")]
    return next(filter(None, (each.find_spec(name, path, target) for each in others)), None)


class Finder:
    """Takes `reknit` from the sidecar, and calls a hook after each module that has one."""

    def __init__(self, hooked: bool) -> None:
        self.hooked = hooked
        self.hooks: list[tuple[str, Callable[[ModuleType], None]]] = []
        self.started = False

    def start(self) -> None:
        if not self.started:
            self.started = True
            call_reknit("start", self.load_hooks)

    def load_hooks(self) -> None:
        self.hooks = importlib.import_module("reknit._launch.hooks").start()
        for name, hook in [each for each in self.hooks if each[0] in sys.modules]:
            hook(sys.modules[name])

    def after_import(self, name: str, module: ModuleType) -> None:
        for hook in [hook for hooked, hook in self.hooks if hooked == name]:
            call_reknit(f"attach to {name}", hook, module)
        self.start()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "reknit":  # before any copy in the image, which may be of another release
            package = os.path.realpath(os.path.join(HERE, name))
            return PathFinder.find_spec(name, [os.path.dirname(package)])
        if self.hooked and name in FRAMEWORKS:
            self.start()
        if not self.hooked or (name != "torch" and name not in dict(self.hooks)):
            return None
        spec = find_with_later_finders(self, name, path, target)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules
                    vars(spec.loader).pop("exec_module", None)  # so that it can be pickled
                    self.after_import(name, module)

            vars(spec.loader)["exec_module"] = execute_and_hook
        return spec


class ImportWatcher:
    """Tells reknit._launch.warm when the script has imported a library, and what else it has."""

    def __init__(self, parent: int) -> None:
        self.parent = parent
        self.began = time.time()
        self.descriptors = set(os.listdir("/proc/self/fd"))
        self.others = ["__main__", "sitecustomize", "usercustomize"]  # than libraries
        self.in_library = False
        self.on_import: Callable[[str], None] | None = None  # once no more templates can be made

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package in LIBRARIES:
            self.tell("before_import")
        if self.on_import:
            self.on_import(name)
        if self.on_import or self.in_library:
            return None
        if package not in LIBRARIES:
            self.others.append(name)
            return None
        with self.inside_library():
            spec = find_with_later_finders(self, name, path, target)
        if spec and package != "reknit" and "-packages/" not in (spec.origin or ""):
            self.others.append(name)
        elif spec and type(spec.loader) is SourceFileLoader:
            self.watch(spec.loader)
        return spec

    def watch(self, loader: SourceFileLoader) -> None:
        execute = loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)  # the module keeps it, and it may be pickled
            with self.inside_library():
                execute(module)
            self.tell("after_import")

        vars(loader)["exec_module"] = execute_and_tell

    def tell(self, news: str) -> None:
        warm = sys.modules.get("reknit._launch.warm")
        if warm and "torch" in sys.modules and not self.in_library and not self.on_import:
            with self.inside_library():
                getattr(warm, news)()

    @contextlib.contextmanager
    def inside_library(self) -> Iterator[None]:
        before, self.in_library = self.in_library, True
        try:
            yield
        finally:
            self.in_library = before


def start_when_rank_is_read(finder: Finder) -> None:
    """A script may read it above its `import torch`, and would take the default for its rank."""

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> object:
            try:
                return super().__getitem__(name)
            except KeyError:
                if name != "RANK" or finder.started or not reader_imports_a_framework():
                    raise
            finder.start()
            return self[name]

    os.environ.__class__ = Environment


def reader_imports_a_framework() -> bool:
    """Unless it names Reknit, and so joins by itself."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    names = {name.partition(".")[0] for name in frame.f_code.co_names}
    in_library = "-packages/" in frame.f_code.co_filename
    return not in_library and "reknit" not in names and bool(names & {"torch", *FRAMEWORKS})


def run_the_images_own() -> None:
    others = [entry for entry in sys.path if os.path.basename(entry) != os.path.basename(HERE)]
    spec = PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def main() -> None:
    # What a trainer starts, such as a loader's worker, is no trainer.
    helper = "REKNIT_JOINED" in os.environ or "--multiprocessing-fork" in getattr(sys, "argv", ())
    finder = Finder(hooked=not helper)
    sys.meta_path.insert(0, finder)
    try:
        run_the_images_own()
    finally:
        if not helper and "REKNIT_LAUNCHER_PID" in os.environ:
            finder.start()
        elif not helper:
            start_when_rank_is_read(finder)
    parent = int(os.environ.pop("REKNIT_TEMPLATE_PARENT", 0))
    if parent and parent == os.getppid():
        sys.meta_path.insert(0, ImportWatcher(parent))


main()
