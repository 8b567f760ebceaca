"""Whether jobs load NVIDIA's libraries or the doubles."""

import os

from support.harness import BUILD

REAL = os.environ.get("REKNIT_TEST_GPU") == "real"
DOUBLES = BUILD / "tests" / "doubles"
ON_DOUBLES = {"LD_LIBRARY_PATH": str(DOUBLES), "REKNIT_NCCL_LIBRARY": str(DOUBLES / "libnccl.so.2")}
