"""Watches the script's modules, classes and functions: their globals, attributes and closures."""

import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .assignments import Cell, Members, Names, held_by
from .bytecode import attributes_of, codes_within, globals_of, imports_of, names_of, values_read_by
from .fingerprints import hides_class
from .frames import Script
from .inventory import Inventory, Parts
from .watched import ABSENT


class Reach(NamedTuple):
    """What a function's result may depend on."""

    names: set[str]  # all that its code uses, other than locals
    values: set[str]  # those of them that it does more with than call as methods
    parameters: set[str]


class ScriptCode:
    def __init__(self, script: Script, found: Inventory) -> None:
        self._script, self._found = script, found
        self.functions: set[FunctionType] = set()
        self.codes: set[CodeType] = set()
        self.attribute_names: set[str] = set()  # that the code uses, on whichever object
        self._globals: dict[int, Names] = {}
        self._modules: list[ModuleType] = []  # the script's own, that its code refers to

    def add_code(self, code: CodeType) -> None:
        """For what it reaches through a module, as in `utils.count += 1`."""
        self.codes.update(codes_within(code))
        names = attributes_of(code) - self.attribute_names
        self.attribute_names |= names
        for module in self._modules:
            self.add_globals(vars(module), names & vars(module).keys())

    def add_globals(self, values: dict[str, Any], names: Iterable[str]) -> None:
        module = values.get("__name__")
        if id(values) not in self._globals:
            key = f"globals of {module}"
            while key in self._found.watched:  # attrs gives the methods that it makes a copy
                key += "'"
            self._found.watched[key] = self._globals[id(values)] = Names(values, set())
        watched = self._globals[id(values)]
        for name in sorted(set(names).difference(watched.names or ())):
            watched.add(name)
            path = name if module == "__main__" else f"{module}.{name}"
            self._found.pending.append((path, values.get(name)))

    def watch_module(self, module: ModuleType) -> None:
        if self._script.has_module(vars(module).get("__name__")):
            self.add_globals(vars(module), self.attribute_names & vars(module).keys())
            self._modules.append(module)

    def watch_class(self, name: str, kind: type) -> Parts:
        if not self._script.has_module(kind.__module__):
            return
        members = {k: v for k, v in vars(kind).items() if not k.startswith(("__", "_abc_"))}
        data = [key for key, each in members.items() if not hasattr(type(each), "__get__")]
        self._found.watched[name] = Names(Members(kind, data))
        for key, each in vars(kind).items():
            if hides_class(each):
                continue
            function = each.__func__ if isinstance(each, staticmethod | classmethod) else each
            yield f".{key}", each.fget if isinstance(each, property) else function
        yield from ((".__base__", base) for base in kind.__bases__)

    def reach_of(self, function: FunctionType) -> Reach:
        """With that of the functions that it names."""
        code = function.__code__
        names: set[str] = set()
        pending = [function]
        for each in pending:  # which grows
            new = {*names_of(each.__code__), *each.__code__.co_freevars} - names
            names |= new
            pending += [other for other in self.functions if other.__name__ in new]
        values = {name for each in pending for name in values_read_by(each.__code__)}
        return Reach(names, values, {*code.co_varnames[: code.co_argcount]})

    def is_scripts(self, function: FunctionType) -> bool:
        return self._script.has_module(function.__globals__.get("__name__"))

    def watch_function(self, name: str, function: FunctionType) -> Parts:
        if self.is_scripts(function):
            self.functions.add(function)
            self.add_code(function.__code__)
            attributes = vars(function)
            self._found.watched[f"attributes of {name}"] = Names(attributes)
            yield from ((f".{key}", each) for key, each in attributes.items())
            for key, value in _defaults_of(function).items():
                yield f"'s {key}", value
            self.add_globals(function.__globals__, globals_of(function.__code__))
            for key in imports_of(function.__code__):
                yield f"'s {key}", sys.modules.get(key)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for key, cell in cells:
                self._found.watched[f"cell of {name}'s {key}"] = Cell(cell)
                if (value := held_by(cell)) is not ABSENT:
                    yield f"'s {key}", value
        if wrapped := vars(function).get("__wrapped__"):  # as by torch.no_grad()
            yield ".__wrapped__", wrapped


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    last = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(last, reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})
