"""The script's hooks that a loop adds to a model and its parameters, or removes from them."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .frames import Script
from .watched import Watched

OF_LAYERS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# With the methods that make them, as a tensor has none at first.
OF_TENSORS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)

Place = tuple[str, str, int]  # an owner's name, its table, and the key in that


def is_scripts(hook: object, script: Script) -> bool:
    return script.has_module(getattr(getattr(hook, "func", hook), "__module__", None))


class Hooks(Watched):
    def __init__(self, model: nn.Module, script: Script) -> None:
        self._script = script
        self._owners: dict[str, Any] = dict([*model.named_modules(), *model.named_parameters()])
        self._initial = self._find()
        self._registered = RemovableHandle.next_id  # which any new hook adds to

    def _tables(self) -> Iterator[tuple[str, str, dict[int, Any]]]:
        for name, owner in self._owners.items():
            for kind in OF_TENSORS if isinstance(owner, Tensor) else OF_LAYERS:
                if table := getattr(owner, kind, None):
                    yield name, kind, table

    def _find(self) -> dict[Place, Any]:
        return {
            (name, kind, key): hook
            for name, kind, table in self._tables()
            for key, hook in table.items()
            if is_scripts(hook, self._script)
        }

    def look(self) -> None:
        if not self.changed and (self._initial or self._registered != RemovableHandle.next_id):
            self.changed = self._find().keys() != self._initial.keys()
            self._registered = RemovableHandle.next_id

    def take(self) -> Any:
        """Those from set-up go by their order, as their keys may differ in another process."""
        now, added = self._find(), {}
        for place, hook in now.items():
            if place not in self._initial:
                owner = vars(self._owners[place[0]])
                options = [each for each in _OPTIONS if place[2] in owner.get(each, ())]
                keys = [*getattr(self._owners[place[0]], place[1])]
                is_prepended = min(keys[keys.index(place[2]) :]) < place[2]
                added[place] = hook, options, owner.get("_is_full_backward_hook"), is_prepended
        return [place in now for place in self._initial], added, RemovableHandle.next_id

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        """With the same keys, so that the handles of an epoch's first lines still fit."""
        self.changed, (remain, added, registered), now = True, saved, self._find()
        kept = {place for place, stays in zip(self._initial, remain, strict=False) if stays}
        for name, kind, key in now.keys() - kept:
            del getattr(self._owners[name], kind)[key]
        for (name, kind, key), (hook, options, is_full, is_prepended) in sorted(added.items()):
            owner = self._owners[name]
            if (hook := settle(hook, now.get((name, kind, key)))) is None:
                continue
            if getattr(owner, kind) is None:
                _make_table(owner, OF_TENSORS[kind])
            getattr(owner, kind)[key] = hook
            getattr(owner, kind).move_to_end(key, last=not is_prepended)
            for each in options:
                getattr(owner, each)[key] = True
            if is_full is not None:
                owner._is_full_backward_hook = is_full
        RemovableHandle.next_id = max(RemovableHandle.next_id, registered)

    def remove(self, key: int) -> None:
        for _, _, table in [*self._tables()]:
            if key in table and is_scripts(table[key], self._script):
                del table[key]


def _make_table(tensor: Tensor, method: str) -> None:
    registered, was_trained = RemovableHandle.next_id, tensor.requires_grad
    getattr(tensor.requires_grad_(True), method)(lambda _: None).remove()
    tensor.requires_grad_(was_trained)
    RemovableHandle.next_id = registered


class RestoredHandle(RemovableHandle):
    """For a hook that the loop has added. The pickle of torch's own would lead to a copy."""

    def __init__(self, key: int, watchers: list[Hooks]) -> None:
        self.id, self._watchers = key, watchers

    def remove(self) -> None:
        for each in self._watchers:
            each.remove(self.id)
