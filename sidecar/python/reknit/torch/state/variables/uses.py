"""Reads from the script's source what the loop does with each variable and attribute, by name.

Where a set must tell the variable `rows` from the attribute of that name, it has that as `.rows`.
"""

import ast
import functools
import itertools
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType

from .bytecode import codes_within

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_CHANGING_METHODS = {"pop", "popleft", "popitem", "setdefault"}  # whose result is used
_READING_FUNCTIONS = {"print", "save", "dump", "append", "log", "info"}  # whose result is not
_READS = (["os", "read"], ["os", "readv"], ["os", "lseek"])
_LOADING = {"__getitem__", "__getitems__", "__len__"}
_PASSING_ITEMS = {"items", "values", "get", "enumerate", "zip", "reversed", "sorted", "tqdm"}
_PASSING_ITEMS |= {"parameters", "named_parameters", "buffers", "state_dict", "detach", "numpy"}
_OF_GRADIENTS = {"grad", "zero_grad"}


class Uses:
    def __init__(
        self,
        loops: Iterable[tuple[CodeType, int]],
        functions: Mapping[CodeType, set[str]],
        data_sets: Collection[str],
    ) -> None:
        """`loops` has a line of each. `functions` are the script's, and the names they go by.

        `data_sets` has the names of those.
        """
        self.named: set[str] = set()
        self.read: set[str] = set()  # its value, or a result of its methods, is used
        self.read_members: set[str] = set()  # those of them that are attributes
        self.written: set[str] = set()  # stored into, or a method is called for its effect
        self.targets: set[tuple[str, ...]] = set()  # the whole chains of those
        self.with_gradients: set[str] = set()  # whose gradients, or whose parts', are used
        self.descriptors: set[str] = set()  # given to os.read or the like, or such a number itself
        self._sources: defaultdict[str, set[str]] = defaultdict(set)  # what a name may stand for
        self._functions, self._data_sets = functions, {"dataset", "train_dataset", *data_sets}
        self._marked: set[str] = set()  # as `named`
        for code, line in loops:
            self._add(code, _loop_at(code, line))
        loading = {each for each in functions if each.co_name in _LOADING}
        uncalled = self._add_called(functions.keys() - loading)
        self.named_outside_loading = {*self._marked}
        self._add_called(uncalled | loading)
        _nodes_of.cache_clear()
        for names in (self.read, self.written, self.descriptors, self.with_gradients):
            while more := {each for name in names for each in self._sources[name]} - names:
                names |= more
        for names in (self.read, self.descriptors, self.with_gradients):
            names |= {each.lstrip(".") for each in names}

    def _add_called(self, uncalled: set[CodeType]) -> set[CodeType]:
        """Returns the others."""
        while called := [each for each in uncalled if self._may_run(each)]:
            uncalled = uncalled.difference(called)
            for code in called:
                self._add(code, _function_of(code))
        return uncalled

    def may_write(self, labels: Iterable[str]) -> bool:
        """To a variable or attribute with one of these names."""
        return any(each in self.written or f".{each}" in self.written for each in labels)

    def _may_run(self, code: CodeType) -> bool:
        name = code.co_name
        if name in ("__init__", "__post_init__"):
            return False
        is_implicit = name == "forward" or name.startswith("__")
        return is_implicit or not self.named.isdisjoint(self._functions[code])

    def _add(self, code: CodeType, tree: ast.AST | None) -> None:
        if tree is None:  # it has no source
            for each in codes_within(code):
                for found in (self.named, self.read, self.read_members):
                    found.update(each.co_names, each.co_varnames, each.co_freevars)
                self._marked.update(f".{name}" for name in each.co_names)
                if _OF_GRADIENTS & {*each.co_names}:
                    self.with_gradients.update(each.co_names, each.co_varnames, each.co_freevars)
                if any({*call} <= {*each.co_names} for call in _READS):
                    self.descriptors.update(each.co_names, each.co_varnames, each.co_freevars)
            return
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        for node, parent in parents.items():
            if isinstance(parent, ast.Assign) and node is parent.value:
                self._alias(parent.targets, node)
            elif isinstance(parent, ast.For | ast.comprehension) and node is parent.iter:
                self._alias([parent.target], node)
            if isinstance(node, ast.Call) and node.args and _names_in(node.func) in _READS:
                first = node.args[0]
                self.descriptors.update(_names_in(first) or [ast.unparse(first)])
            if isinstance(node, ast.Call) and _names_in(node.func) == ["setattr"]:
                owner, key, *_ = (*node.args, None, None)
                self.targets.add((*_names_in(owner), str(getattr(key, "value", ""))))
            if (names := _names_in(node)) and _inner(parent) is not node:
                self.named.update(names)
                self._classify(node, names, parents)

    def _classify(self, node: ast.AST, names: list[str], parents: dict[ast.AST, ast.AST]) -> None:
        """`node` is a whole chain, such as `self.rows[3].add_(1)`."""
        parent, marked = parents[node], self._mark(names)
        self._marked.update(marked)
        call = parents[parent] if isinstance(parent, ast.keyword) else parent
        is_bare = isinstance(node, ast.Name | ast.Attribute)
        if not _OF_GRADIENTS.isdisjoint(names[1:]):
            self.with_gradients.update(marked)
        for chain in () if is_bare else _held_by(node):  # as in `clip(model.parameters())`
            for name in self._mark(chain):
                self._pass(node, name, call)
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            is_rebound = is_bare and not isinstance(parent, ast.AugAssign)
            self.written.update(self._mark(names[:-1]) if is_rebound else marked)
            self.targets.add(tuple(names))
        elif isinstance(parent, ast.Expr | ast.withitem):
            self.written.update(self._mark(names[:-1]) or marked)
            self.targets.add(tuple(names[:-1] or names))
        else:
            is_held = is_bare and (_is_test(node, parent) or self._pass(node, marked[-1], call))
            self.read.update(names[:-1] if is_held else names)
            self.read_members.update(names[1:])
            if isinstance(node, ast.Call) and _changes(names[-1]):
                self.written.update(self._mark(names[:-1]))
                self.targets.add(tuple(names[:-1] or names))
            elif is_bare and not is_held and _is_for_effect(call, parents.get(call)):
                self.written.add(marked[-1])
                self.targets.add(tuple(names))

    def _mark(self, names: list[str]) -> list[str]:
        """Of a chain. A tensor's `.data` is not the attribute that data sets have by that name."""
        pairs = itertools.pairwise(names)
        return names[:1] + [f".{k}" for owner, k in pairs if k != "data" or self._has_data(owner)]

    def _has_data(self, owner: str) -> bool:
        names = {owner, *(each.lstrip(".") for each in self._sources[owner])}
        return owner == "self" or not names.isdisjoint(self._data_sets)

    def _alias(self, targets: list[ast.expr], value: ast.AST) -> None:
        sources = {name for chain in _held_by(value) for name in self._mark(chain)}
        for target in targets:
            for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                if isinstance(each, ast.Name):
                    self._sources[each.id] |= sources

    def _pass(self, node: ast.AST, name: str, call: ast.AST | None) -> bool:
        """Whether it is an argument to a function of the script's, whose parameter takes over."""
        if not isinstance(call, ast.Call):
            return False
        callee, parameters = _names_in(call)[-1:], []
        for code in (k for k, names in self._functions.items() if not names.isdisjoint(callee)):
            own = [k for k in code.co_varnames[: code.co_argcount] if k not in ("self", "cls")]
            found = [k for k, each in zip(own, call.args, strict=False) if each is node]
            parameters += found + [k.arg for k in call.keywords if k.value is node and k.arg in own]
        for parameter in parameters:
            self._sources[parameter].add(name)
        return bool(parameters)


def _inner(node: ast.AST) -> ast.AST | None:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return node.value
    return node.func if isinstance(node, ast.Call) else None


def _names_in(node: ast.AST | None) -> list[str]:
    """Along a chain of attributes, subscripts and calls."""
    if isinstance(node, ast.Name):
        return [node.id]
    if node is None or (inner := _inner(node)) is None:
        return []
    return [*_names_in(inner), node.attr] if isinstance(node, ast.Attribute) else _names_in(inner)


def _held_by(node: ast.AST) -> Iterator[list[str]]:
    """The chains that lead to the objects that its value may be, or be a part of."""
    if isinstance(node, ast.Call):
        if _PASSING_ITEMS & {*_names_in(node)[-1:]}:
            yield from (chain for each in (node.func, *node.args) for chain in _held_by(each))
    elif isinstance(node, ast.Name):
        yield [node.id]
    elif isinstance(node, ast.Subscript):
        yield from _held_by(node.value)
    elif isinstance(node, ast.Attribute):
        yield from ([*chain, node.attr] for chain in [*_held_by(node.value)] or [[""]])


def _changes(method: str) -> bool:
    return method in _CHANGING_METHODS or (method.endswith("_") and not method.endswith("__"))


def _is_for_effect(call: ast.AST, parent: ast.AST | None) -> bool:
    """As `random.shuffle(rows)` is."""
    is_dropped = isinstance(call, ast.Call) and isinstance(parent, ast.Expr)
    return is_dropped and _READING_FUNCTIONS.isdisjoint(_names_in(call)[-1:])


def _is_test(node: ast.AST, parent: ast.AST) -> bool:
    """As in `if writer:` and `writer is not None`."""
    if isinstance(parent, ast.Compare):
        return all(isinstance(each, ast.Is | ast.IsNot) for each in parent.ops)
    if isinstance(parent, ast.BoolOp):
        return isinstance(parent.op, ast.And)
    return getattr(parent, "test", None) is node or isinstance(getattr(parent, "op", 0), ast.Not)


@functools.cache
def _nodes_of(path: str) -> list[ast.For | ast.While | _Function]:
    """Each comes before those inside it."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # it has been edited since
        return []
    return [each for each in ast.walk(tree) if isinstance(each, ast.For | ast.While | _Function)]


def _loop_at(code: CodeType, line: int) -> ast.AST | None:
    for node in _nodes_of(code.co_filename):
        is_around = code.co_firstlineno <= node.lineno <= line <= (node.end_lineno or 0)
        if is_around and isinstance(node, ast.For | ast.While):
            return node
    return _function_of(code)


def _function_of(code: CodeType) -> ast.AST | None:
    found: list[ast.stmt] = []
    for node in _nodes_of(code.co_filename):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        if isinstance(node, _Function) and first == code.co_firstlineno:
            found += [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    return ast.Module(found, []) if found else None
