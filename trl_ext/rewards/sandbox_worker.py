"""The program inside both sandboxes, the solution's and the tests'. It uses the standard library alone.

The two talk in lines of JSON. A plain value is copied. Any other object stays where it is, and the other side gets a
`Remote` for it. The solution can send anything, so the tests rely only on `Link.decode` and `Link.allows`.
"""

import ast
import builtins
import json
import operator
import os
import resource
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from importlib import import_module
from typing import Any, NoReturn

SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
MAPPINGS = {kind.__name__: kind for kind in (dict, Counter, OrderedDict)}
# Types that are copied by calling their constructor, each with a function that gives the arguments.
BUILT: dict[str, Callable[[Any], Any]] = {
    "builtins.complex": lambda number: (number.real, number.imag),
    "builtins.range": lambda span: (span.start, span.stop, span.step),
    "builtins.slice": lambda span: (span.start, span.stop, span.step),
    "decimal.Decimal": lambda number: (str(number),),
    "fractions.Fraction": lambda number: (number.numerator, number.denominator),
    "datetime.date": lambda day: (day.year, day.month, day.day),
    "datetime.time": lambda time: (time.hour, time.minute, time.second, time.microsecond, time.tzinfo),
    "datetime.datetime": lambda moment: (*moment.timetuple()[:6], moment.microsecond, moment.tzinfo),
    "datetime.timedelta": lambda span: (span.days, span.seconds, span.microseconds),
    "datetime.timezone": lambda zone: (zone.utcoffset(None),),
}
TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str)} | SEQUENCES | MAPPINGS
# No comparison, arithmetic or `in`: with those an object could agree with whatever a test expects.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": operator.call,
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str, repr, isinstance)},
    **{function.__name__: function for function in (operator.getitem, operator.setitem, operator.delitem)},
}
# Methods such as `isdigit` and `issubset` are not forwarded either, since an object could always answer True.
VERDICTS = {"startswith", "endswith", *(name for name in dir(str) + dir(set) if name.startswith("is"))}


def fail() -> NoReturn:
    """End the process at once, in a way that no `except` in a test can catch."""
    os._exit(1)


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: self._link.ask(operation, self, *arguments, **keywords)


class Remote:
    """An object of the other side. It equals only itself."""

    _link: "Link"
    __call__, __setattr__, __iter__, __next__ = map(_forwarded, ("call", "setattr", "iter", "next"))
    __len__, __bool__, __str__, __repr__ = map(_forwarded, ("len", "bool", "str", "repr"))
    __getitem__, __setitem__, __delitem__ = map(_forwarded, ("getitem", "setitem", "delitem"))

    def __init__(self, link: "Link", number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __getattr__(self, name: str) -> Any:
        if name in VERDICTS or (name.startswith("__") and name not in ("__name__", "__doc__")):
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __instancecheck__(self, instance: Any) -> bool:
        return type(instance) is Remote and self._link.ask("isinstance", instance, self)


class Link:
    def __init__(self, reading: int, writing: int, is_guarded: bool) -> None:
        self._reader, self._writer, self._is_guarded = os.fdopen(reading, "rb"), os.fdopen(writing, "wb"), is_guarded
        self._ours: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.send("ask", operation, self.encode([arguments, keywords]))
        error, result, changed = self.wait()
        if changed:
            for ours, theirs in zip([*arguments, *keywords.values()], changed, strict=True):
                _refill(ours, theirs)
        if error is None:
            return result
        if not _is_error(error) or (issubclass(error, StopIteration) and operation != "next"):
            fail()  # a stray `StopIteration` would end a test's `map` early, as if all its cases had passed
        raise error(*result)

    def wait(self) -> Any:
        """Answer the other side until it gives a result. If it has gone, or talks nonsense, this side ends."""
        try:
            while (message := json.loads(self._reader.readline()))[0] == "ask":
                self._answer(*message[1:])
            return self.decode(message[1])
        except BaseException:
            fail()

    def send(self, *message: Any) -> None:
        try:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()
        except OSError:
            fail()

    def allows(self, operation: str, arguments: Any) -> bool:
        """A solution may use what a test hands it, and cannot get from there to the test's code."""
        if not self._is_guarded or operation not in ("getattr", "setattr"):
            return True
        return type(arguments[0]).__module__ == "__main__" and not arguments[1].startswith("_")

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and value.bit_length() < 64):
            return value
        if kind is int:
            return ["int", hex(value)]  # Python limits the digits of a decimal
        if kind in SEQUENCES.values():
            return [kind.__name__, *map(self.encode, value)]
        if kind in MAPPINGS.values() or kind is defaultdict:
            return ["dict" if kind is defaultdict else kind.__name__, *map(self.encode, value.items())]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", *map(self.encode, (kind.__name__, kind._fields, tuple(value)))]
        if (name := f"{kind.__module__}.{kind.__name__}") in BUILT:
            return [name, *map(self.encode, BUILT[name](value))]
        if kind is type and (value in TYPES.values() or (_is_error(value) and value.__module__ == "builtins")):
            return ["type", value.__name__]
        if _is_error(value):
            for number, theirs in self._theirs.items():
                if value is theirs:
                    return ["yours", number]
        if kind is Remote:
            return ["yours", value._number]
        self._ours[id(value)] = value
        if _is_error(value):
            return ["error", id(value), value.__name__, self.encode(next(filter(_is_error, value.__bases__)))]
        return ["mine", id(value)]

    def decode(self, data: Any) -> Any:
        if data is None or type(data) in (bool, int, float, str):
            return data
        tag, parts = data[0], [self.decode(part) for part in data[1:]]
        if tag in SEQUENCES:
            return SEQUENCES[tag](parts)
        if tag in MAPPINGS:
            return MAPPINGS[tag](dict(parts))
        if tag in BUILT:
            module, name = tag.split(".")
            return getattr(import_module(module), name)(*parts)
        match tag, *parts:
            case "int", str(digits):
                return int(digits, 16)
            case "namedtuple", str(name), tuple(names), tuple(values):
                return namedtuple(name, names, rename=True, module="collections")(*values)
            case "type", str(name) if name in TYPES or _is_error(getattr(builtins, name)):
                return TYPES.get(name) or getattr(builtins, name)
            case "yours", int(number):
                return self._ours[number]
            case "mine", int(number):
                return self._theirs.setdefault(number, Remote(self, number))
            case "error", int(number), str(name), base if _is_error(base):
                return self._theirs.setdefault(number, type(name, (base,), {"__module__": "solution"}))
        fail()

    def _answer(self, operation: str, given: Any) -> None:
        arguments, keywords = self.decode(given)
        error: type | None = None
        try:
            if not self.allows(operation, arguments):
                raise AttributeError(arguments[1])
            result = OPERATIONS[operation](*arguments, **keywords)
        except Exception as raised:
            error, result = type(raised), raised.args
        has_changed = self.encode([arguments, keywords]) != given
        self.send("result", self.encode([error, result, has_changed and [*arguments, *keywords.values()]]))


def _is_error(value: Any) -> bool:
    return type(value) is type and issubclass(value, Exception)


def _refill(ours: Any, theirs: Any) -> None:
    """Copy back the changes that the other side's function made in place to an argument."""
    if type(ours) in (list, deque, bytearray) and type(theirs) is type(ours) and ours != theirs:
        ours.clear()
        ours.extend(theirs)
    elif isinstance(ours, dict | set) and isinstance(theirs, dict | set) and ours != theirs:
        ours.clear()
        ours.update(theirs)


def serve_solution(job: dict[str, Any], link: Link) -> None:
    module = sys.modules["solution"] = types.ModuleType("solution")  # so that its `__main__` block does not run
    exec(job["solution"], vars(module))
    link.send("result", link.encode(module))
    link.wait()


def run_tests(job: dict[str, Any], link: Link) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    names, tree, solution = vars(module), ast.parse(job["tests"]), link.wait()
    exec(job["helpers"], names)
    _add_names(names, tree, _names_in(ast.parse(job["entry_point"]), ast.Load), solution)
    imported = sys.modules["solution"] = types.ModuleType("solution")
    vars(imported).update(__all__=[], __getattr__=lambda name: getattr(solution, name))
    if "unittest" in job["tests"]:  # its runners report a failure, and go on
        import_module("unittest").TestResult.stopTest = lambda result, _: result.wasSuccessful() or fail()
    try:
        exec(compile(tree, "tests", "exec"), names)
    except SystemExit as leaving:  # the tests' own, as from `unittest.main`
        if leaving.code:
            raise


def _add_names(names: dict[str, Any], tests: ast.AST, entry_points: set[str], solution: Any) -> None:
    """The solution fills only the names that the tests lack, so that it cannot bring its own `abs` or `math`."""
    read = {name for name in _names_in(tests, ast.Load) if not name.startswith("__")}
    owners = {node.value for node in ast.walk(tests) if isinstance(node, ast.Attribute)}
    modules = {node.id for node in owners if isinstance(node, ast.Name)} & sys.stdlib_module_names
    lacking, bound = read - modules - names.keys() - vars(builtins).keys(), _names_bound(tests)
    sources = {node.module for node in ast.walk(tests) if isinstance(node, ast.ImportFrom)} | bound
    if not (lacking - bound or entry_points or "solution" in sources):
        lacking = read - modules  # the task is a function with a name like `sum`
    for name in modules - bound - names.keys():
        names[name] = import_module(name)
    for name in sorted(lacking | entry_points):
        if name in entry_points or hasattr(solution, name):
            names[name] = getattr(solution, name)


def _names_in(tree: ast.AST, use: type) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _names_bound(tree: ast.AST) -> set[str]:
    """By assignment, or as a definition, an import, a parameter or a caught exception."""
    nodes = (node for node in ast.walk(tree) if not isinstance(node, ast.keyword))
    named = (getattr(node, field, None) for node in nodes for field in ("name", "asname", "arg"))
    return _names_in(tree, ast.Store) | {name for name in named if name}


def main() -> None:
    job = json.load(sys.stdin)
    report, nowhere = os.dup(1), os.open(os.devnull, os.O_RDWR)
    for name, limit in job["limits"].items():
        kind = getattr(resource, name)
        allowed = resource.getrlimit(kind)[1]
        limit = limit if allowed == resource.RLIM_INFINITY else min(limit, allowed)
        resource.setrlimit(kind, (limit, limit))
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    os.write(report, b"\0")
    link = Link(job["reading"], job["writing"], is_guarded="tests" in job)
    if "tests" in job:
        run_tests(job, link)
        os.write(report, b"passed")
    else:
        serve_solution(job, link)


if __name__ == "__main__":
    main()
