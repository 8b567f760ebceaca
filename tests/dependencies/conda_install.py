"""Usage: conda_install.py PREFIX PACKAGE...  Installs from conda-forge, without micromamba."""

import asyncio
import os
import sys

import rattler


async def install(prefix, packages):
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(sys.argv[1], sys.argv[2:]))
# The library's threads can crash an interpreter that is shutting down.
os._exit(0)
