"""Finds a module's preamble: the first statements, which do the same in every process.

They import, define and assign. They print nothing, and read no file, clock or generator, so a fork
that has run them equals a new process that runs them again.
"""

import ast
import math

_CALLS = {
    "": "bool classmethod dict float frozenset int len list property set staticmethod str tuple",
    "abc": "abstractmethod",
    "collections": "namedtuple",
    "contextlib": "contextmanager",
    "dataclasses": "dataclass field",
    "functools": "cache cached_property lru_cache",
    "logging": "getLogger",
    "os": "getenv",
    "os.environ": "get pop setdefault update",
    "os.path": "abspath dirname join",
    "pathlib": "Path",
    "re": "compile",
    "sys.path": "append insert",
    "torch": "inference_mode no_grad",
    "typing": "NewType TypeVar overload",
    "warnings": "filterwarnings simplefilter",
}
_HARMLESS = {f"{owner}.{name}" for owner, names in _CALLS.items() for name in names.split()}
_HARMLESS |= {"pathlib.Path().resolve", "pathlib.Path().absolute"}
_STATEMENTS = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)
_CALLED_UNSEEN = ("__init_subclass__", "__class_getitem__", "__getattr__")


def end_of(source: bytes, is_main: bool) -> float:
    """The line of the first statement after it, or infinity."""
    names: dict[str, str] = {}
    for statement in ast.parse(source).body:
        if not is_main and _is_main_guard(statement):
            continue
        if not _is_harmless(statement, names):
            decorators = getattr(statement, "decorator_list", [])
            return min(each.lineno for each in [statement, *decorators])
    return math.inf


def _is_main_guard(node: ast.AST) -> bool:
    if not isinstance(node, ast.If) or node.orelse:
        return False
    return ast.unparse(node.test) == "__name__ == '__main__'"


def _full_name(node: ast.AST, names: dict[str, str]) -> str:
    match node:
        case ast.Name():
            return names.get(node.id, f".{node.id}")
        case ast.Attribute():
            return f"{_full_name(node.value, names)}.{node.attr}"
        case ast.Call():
            return f"{_full_name(node.func, names)}()"
    return "?"


def _is_harmless(node: ast.AST, names: dict[str, str]) -> bool:
    """`names` gathers what each name stands for."""
    parts = list(ast.iter_child_nodes(node))
    called = [each for each in getattr(node, "decorator_list", []) if type(each) is not ast.Call]
    match node:
        case ast.Import():
            for each in node.names:
                package = each.name.partition(".")[0]
                names[each.asname or package] = each.name if each.asname else package
        case ast.ImportFrom():
            module = "?" if node.level else node.module
            names.update({each.asname or each.name: f"{module}.{each.name}" for each in node.names})
        case ast.FunctionDef() | ast.AsyncFunctionDef() if node.name not in _CALLED_UNSEEN:
            parts = [each for each in parts if not isinstance(each, ast.stmt)]
            names[node.name] = "?"
        case ast.ClassDef() if not node.keywords:
            names[node.name] = "?"
        case ast.Name(ctx=ast.Store()):
            names[node.id] = "?"
        case ast.Call():
            called = [node.func]
        case ast.stmt() if not isinstance(node, (*_STATEMENTS, ast.If, ast.Try, ast.Pass)):
            return False
    return all(_full_name(each, names) in _HARMLESS for each in called) and all(
        _is_harmless(each, names) for each in parts
    )
