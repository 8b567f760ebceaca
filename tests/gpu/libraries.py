"""Whether jobs load NVIDIA's libraries or the doubles, and what shows their output."""

import contextlib
import os

from support.harness import BUILD

REAL = os.environ.get("REKNIT_TEST_GPU") == "real"
DOUBLES = BUILD / "tests" / "doubles"
ON_DOUBLES = {"LD_LIBRARY_PATH": str(DOUBLES), "REKNIT_NCCL_LIBRARY": str(DOUBLES / "libnccl.so.2")}


@contextlib.contextmanager
def told(event_log):
    """pytest shows what is printed here only if the test failed."""
    try:
        yield event_log
    finally:
        event_log.close()
        print(event_log.output)
