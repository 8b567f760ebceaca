"""Runs a script as sitecustomize.py would, in a process that has imported its framework."""

import runpy
import sys

from reknit._core.world import current_world
from reknit._launch import hooks

for name, hook in hooks.start():
    if name in sys.modules:
        hook(sys.modules[name])
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
current_world().finalize()  # a fork skips the library's exit handler
