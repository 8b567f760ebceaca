"""Keeps the results of the collectives between two training loops, which the sidecar drops."""

import functools
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..._core.errors import MismatchError
from ...torch.backend import initial_sync
from ...torch.backend.context import Context
from ...torch.backend.process_group import Finish, ProcessGroup
from ...torch.state import codec

Call = list[Any]  # a description, and the result's bytes or None

MOST_BYTES = 256 << 20
_UNKEPT = "an all_to_all, a sparse tensor or one of Reknit's own calls"


class Calls:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._recorded: list[Call] | None = None
        self._answers: deque[Call] | None = None
        self._room = 0.0
        self._started = 0  # the session's count, if no call has passed this by
        self._gap = ""
        stock = ProcessGroup._start

        def start(group: ProcessGroup, *arguments: Any, **options: Any) -> None:
            if self._recorded is None and self._answers is None:
                stock(group, *arguments, **options)
            else:
                self._start(functools.partial(stock, group), *arguments, **options)

        ProcessGroup._start = start  # type: ignore[assignment, method-assign]
        for name in ("allgather_object", "broadcast_object"):
            method = getattr(context.world, name)
            setattr(context.world, name, functools.partial(self._exchange, method))

    def record(self, room: float) -> None:
        self._recorded, self._answers, self._room = [], None, room
        self._started = self._context.session.started

    def replay(self, calls: list[Call]) -> None:
        self._recorded, self._answers = None, deque(calls)

    def stop(self) -> tuple[list[Call], str]:
        """Returns what was recorded, and a description of what could not be."""
        if self._answers:
            raise _mismatch("nothing more", self._answers[0][0])
        self._context.settle()
        self._check_count()
        recorded, self._recorded, self._answers = self._recorded or [], None, None
        return recorded, self._gap

    def _start(
        self,
        stock: Callable[..., None],
        function: Callable[..., int],
        arguments: tuple[object, ...],
        opts: Any,
        written: Tensor | None = None,
        finish: Finish = None,
        *rest: Any,
        **options: Any,
    ) -> None:
        size = 0 if written is None else written.nbytes
        call: Call = [f"{function.__name__.removeprefix('reknit_')} of {size} bytes", None]
        if self._answers is not None:
            if (data := self._answer(call[0])) is not None and written is not None:
                codec.fill(written, data)
            if finish:
                finish()
            return
        if function.__name__ == "reknit_alltoallv":
            self._give_up(_UNKEPT)
        # The weights that DDP begins with are overwritten when training goes on.
        is_model = self._context.making_ddp and size > initial_sync.PIECE
        if self._note(call, 0 if is_model else size) and size and not is_model:
            finish = functools.partial(_keep, call, written, finish)
        stock(function, arguments, opts, written, finish, *rest, **options)
        self._started = self._context.session.started

    def _exchange(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._answers is not None:
            return pickle.loads(self._answer(method.__name__))
        self._check_count()
        result = method(*arguments, **options)
        self._started = self._context.session.started
        if self._recorded is not None:
            data = np.frombuffer(pickle.dumps(result), np.uint8)
            self._note([method.__name__, data], len(data))
        return result

    def _answer(self, description: str) -> Any:
        made, data = self._answers.popleft() if self._answers else ("nothing more", None)
        if made != description:
            raise _mismatch(description, made)
        return data

    def _note(self, call: Call, size: int) -> bool:
        self._check_count()
        self._room -= size
        if self._room < 0:
            self._give_up(f"collectives with results of over {MOST_BYTES >> 20} MiB")
        if self._recorded is not None:
            self._recorded.append(call)
        return self._recorded is not None

    def _check_count(self) -> None:
        if self._recorded is not None and self._started != self._context.session.started:
            self._give_up(_UNKEPT)

    def _give_up(self, cause: str) -> None:
        self._recorded, self._gap = None, self._gap or cause


def _keep(call: Call, written: Any, finish: Finish) -> None:
    call[1] = codec.bytes_of(written).copy()
    if finish:
        finish()


def _mismatch(now: str, before: str) -> MismatchError:
    return MismatchError(
        "this rank does not repeat itself after a restart: between two trainings it called "
        f"{now} where it had called {before}"
    )
