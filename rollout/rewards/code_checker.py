"""The program that tests a solution inside a sandbox. It uses only the standard library.

It forks before it reads its input. The child runs the solution. The parent runs the tests, and
calls the solution through a pipe that carries only data. So the solution can't read the tests,
patch what they use, or bring an `==` of its own. The parent proves a pass by printing a secret word
after the last test, which an early exit can't do.
"""

from __future__ import annotations

import ast
import builtins
import collections
import contextlib
import datetime
import decimal
import fractions
import importlib
import json
import operator
import os
import sys
import types
from typing import Any

_PR_SET_DUMPABLE = 4
_COLLECTIONS: list[Any] = [list, tuple, set, frozenset, collections.deque]
_MAPPINGS: list[Any] = [collections.Counter, collections.OrderedDict, dict]
# For each type, how a value becomes JSON and back. Only the type's own methods read a value, so
# a subclass crosses as the data that it holds.
_SCALARS: dict[Any, tuple[Any, Any]] = {
    int: (lambda value: int.__format__(value, "x"), lambda text: int(text, 16)),
    float: (float.hex, float.fromhex),
    complex: (complex.__repr__, complex),
    str: (str.__str__, str),
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    range: (lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    decimal.Decimal: (decimal.Decimal.__str__, decimal.Decimal),
    fractions.Fraction: (fractions.Fraction.__str__, fractions.Fraction),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: (datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: (lambda value: value.__reduce__()[1], lambda x: datetime.timedelta(*x)),
}
_TYPES = {kind.__name__: kind for kind in [*_SCALARS, *_COLLECTIONS, *_MAPPINGS, bool]}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "matmul", "lt", "le", "gt", "ge")
_OPERATIONS: dict[str, Any] = {
    "call": lambda function, *args, **kwargs: function(*args, **kwargs),
    "state": lambda value: getattr(value, "__dict__", None) or repr(value),
    **{f.__name__: f for f in (getattr, setattr, iter, next, len, bool, str, repr, isinstance)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", *_ARITHMETIC)},
}


class Proxy:
    """A proxy for an object that stays in the other process. It equals no plain value."""

    def __init__(self, peer: PipeEnd, number: int, kind: str) -> None:
        vars(self).update(_peer=peer, _number=number, _kind=kind)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Proxy) or self._kind != other._kind:
            return self is other
        return bool(self._peer.ask("state", self) == self._peer.ask("state", other))

    def __hash__(self) -> int:
        return hash(self._kind)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Proxy) and self._peer.ask("isinstance", value, self)


def _forward(name: str) -> Any:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if name in _ARITHMETIC and not isinstance(args[0], Proxy):
            return NotImplemented  # or abs(result - 0.5) could be made 0
        return self._peer.ask(name, self, *args, **kwargs)

    return method


for _name in _OPERATIONS.keys() - {"state", "getattr", "isinstance"}:
    setattr(Proxy, f"__{_name}__", _forward(_name))


class PipeEnd:
    """One end of the pipes. Either end may use the objects that the other has handed it."""

    def __init__(self, incoming: int, outgoing: int, holds_tests: bool) -> None:
        self.incoming, self.outgoing = os.fdopen(incoming), os.fdopen(outgoing, "w")
        self.holds_tests = holds_tests
        self.own: dict[int, Any] = {}
        self.theirs: dict[int, Any] = {}

    def pack(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is None or kind is bool:
            return value
        if kind is Proxy:
            return ["yours", value._number]
        if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            return self.pack(value.item())
        for base in kind.__mro__:
            if base in _SCALARS:
                return [base.__name__, _SCALARS[base][0](value)]
            if base in _MAPPINGS:
                return [base.__name__, [[*map(self.pack, item)] for item in base.items(value)]]
            if base in _COLLECTIONS:
                items = [*map(self.pack, base.__iter__(value))]
                return [base.__name__, items, getattr(kind, "_fields", None)]
        if kind is type and value in _TYPES.values():
            return ["type", value.__name__]
        self.own[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            builtin = next(base for base in value.__mro__ if base.__module__ == "builtins")
            return ["error", id(value), value.__name__, builtin.__name__]
        return ["mine", id(value), kind.__qualname__]

    def unpack(self, packed: Any) -> Any:
        if packed is None or isinstance(packed, bool):
            return packed
        tag, data, *more = packed
        if tag == "yours":
            return self.own[data]
        if tag == "type":
            return _TYPES[data]
        if tag == "mine":
            return self.theirs.setdefault(data, Proxy(self, data, str(more[0])))
        if tag == "error":
            name, base = more[0], getattr(builtins, more[1])
            if not issubclass(base, Exception):
                raise TypeError(f"{base} is no error")
            error = base if name == more[1] else type(name, (base,), {})
            return self.theirs.setdefault(data, error)
        kind = _TYPES[tag]
        if kind in _SCALARS:
            return _SCALARS[kind][1](data)
        if kind in _MAPPINGS:
            return kind({self.unpack(key): self.unpack(value) for key, value in data})
        if kind is tuple and more[0]:
            return collections.namedtuple("record", more[0], rename=True)(*map(self.unpack, data))
        return kind(map(self.unpack, data))

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        sent = [*map(self.pack, args)]
        self.send(["ask", operation, sent, self.pack(kwargs)])
        outcome, result, changed = self.serve()
        for index, packed in changed:  # a function may change its arguments in place
            _refill(args[index], self.unpack(packed))
        if outcome == "raised":
            error, message = map(self.unpack, result)
            raise error(message)
        return args[result] if outcome == "argument" else self.unpack(result)

    def serve(self) -> Any:
        """Answer requests until the other end sends a result."""
        while line := self.incoming.readline():
            kind, *message = json.loads(line)
            if kind != "ask":
                return [kind, *message]
            self.send(self.answer(*message))
        if self.holds_tests:
            os.write(2, b"The solution exited before the tests finished.\n")
        os._exit(1)  # a test could catch an exception

    def answer(self, operation: str, sent: list[Any], keywords: Any) -> list[Any]:
        args = [*map(self.unpack, sent)]
        try:
            if self.holds_tests:
                _check_access(operation, args)
            result = _OPERATIONS[operation](*args, **self.unpack(keywords))
            same = [n for n, arg in enumerate(args) if arg is result]
            outcome = ["argument", same[0]] if same else ["returned", self.pack(result)]
        except Exception as error:
            outcome = ["raised", [self.pack(type(error)), self.pack(str(error))]]
        after = [(n, self.pack(arg)) for n, arg in enumerate(args) if hasattr(type(arg), "clear")]
        return [*outcome, [(n, packed) for n, packed in after if packed != sent[n]]]

    def send(self, message: list[Any]) -> None:
        print(json.dumps(message), file=self.outgoing, flush=True)


def _check_access(operation: str, args: list[Any]) -> None:
    """Refuses attributes through which the solution could reach the tests' globals."""
    if operation in ("getattr", "setattr", "state"):
        is_private = operation != "state" and args[1].startswith("__")
        if is_private or type(args[0]).__module__ != "tests":
            raise AttributeError("The solution can't reach into the tests.")


def _refill(target: Any, source: Any) -> None:
    if isinstance(target, (dict, set)):
        target.clear()
        target.update(source)
    elif isinstance(target, (list, bytearray, collections.deque)):
        target.clear()
        target.extend(source)


def _run(code: str, scope: dict[str, Any]) -> None:
    exec(compile(code, "<string>", "exec", dont_inherit=True), scope)


def run_solution(peer: PipeEnd) -> None:
    module = sys.modules["solution"] = types.ModuleType("solution")

    def load(parts: list[str], names: list[str]) -> dict[str, Any]:
        sys.path.insert(0, "")
        for part in parts:
            _run(part, vars(module))
        return {name: vars(module)[name] for name in names if name in vars(module)}

    _OPERATIONS["load"] = load
    peer.serve()


def run_tests(peer: PipeEnd, job: dict[str, Any]) -> None:
    module = sys.modules["tests"] = types.ModuleType("tests")
    scope = vars(module)
    _run(job["given"], scope)
    nodes = [node for test in job["tests"] for node in ast.walk(ast.parse(test))]
    # Modules are loaded before the solution runs, since it could write files in their place.
    for node in nodes:
        with contextlib.suppress(ImportError):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    importlib.import_module(alias.name)
            elif isinstance(node, ast.ImportFrom) and node.module:
                importlib.import_module(node.module)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                name = node.value.id  # tests may count on the solution's `import math`
                if name in getattr(sys, "stdlib_module_names", ("math", "re", "sys")):
                    scope.setdefault(name, importlib.import_module(name))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    wanted = (used - scope.keys() - vars(builtins).keys()) | {*job["names"]}
    loaded = peer.ask("load", job["solution"], sorted(wanted))
    scope.update((name, value) for name, value in loaded.items() if name in wanted)
    for test in job["tests"]:
        _run(test, scope)


def main() -> None:
    os.write(1, b"started\n")
    sys.setrecursionlimit(3000)  # a level of a nested value takes several calls to pack
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        # Other processes of this user can then read neither this one's memory nor its input.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    requests, results = os.pipe(), os.pipe()
    if os.fork() == 0:
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        os.close(requests[1])
        os.close(results[0])
        try:
            run_solution(PipeEnd(requests[0], results[1], holds_tests=False))
        finally:
            os._exit(1)
    os.close(requests[0])
    os.close(results[1])
    job = json.load(sys.stdin)
    run_tests(PipeEnd(results[0], requests[1], holds_tests=True), job)
    os.write(1, job["word"].encode())
    os._exit(0)


if __name__ == "__main__":
    main()
