import pytest

pytest.register_assert_rewrite("support")

from support.fixtures import start_job  # noqa: E402

__all__ = ["start_job"]
