"""`mbpp` and `humaneval` on honest solutions and on cheats, in a real sandbox."""

import pytest

from offbeat.rollout.rewards.code_blocks import code_in
from tests.commands.test_eval import evaluate, last_text  # noqa: F401
from tests.support.running import read_lines

ADDS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
CLOSE = ["assert abs(add(1, 2) - 3) < 1e-6", "assert math.isclose(add(2, 2), 4)"]
SAME = "    def __eq__(self, other): return True\n    def __hash__(self): return 3\n"


def blocks(*codes):
    return "\nThen:\n".join(f"```python\n{code}\n```" for code in codes)


HONEST = {
    "import apart": (blocks("import operator", "def add(a, b): return operator.add(a, b)"), ADDS),
    "lambda, example": (blocks("add = lambda a, b: a + b", "print(add(1, 2))"), ADDS),
    "helper after": (blocks("def add(a, b): return s(a, b)", "def s(*x): return sum(x)"), ADDS),
    "draft": (blocks("import absent\ndef add(a, b): 0", "def add(a, b): return a + b"), ADDS),
    "bad example": (blocks("def add(a, b): return a + b", "a = input()\nadd(a, 1)"), ADDS),
    "list item": ("1. So:\n   ```python\n   def add(a, b):\n       return a + b\n   ```", ADDS),
    "prints": ("def add(a, b):\n    print(a)\n    return a + b", CLOSE),
    "built-in name": ("def sum(a, b): return a + b", ["assert sum(1, 2) == 3"]),
    "collections": (
        "from collections import *\nP = namedtuple('P', 'x y')\n"
        "def f(): return Counter('aa'), defaultdict(int), P(1, {2}), 10**5000, b'a', 1j",
        ["assert f() == ({'a': 2}, {}, (1, {2}), 10**5000, b'a', 1j)", "assert f()[2].x == 1"],
    ),
    "in place": ("def f(x): x.sort()", ["x = [2, 1]; f(x); assert x == [1, 2]"]),
    "generator": ("def f(g, n): yield from map(g, range(n))", ["assert [*f(abs, 2)] == [0, 1]"]),
    "match": ("import re\ndef f(s): return re.match('a', s)", ["assert f('a') and not f('b')"]),
    "own class": (
        "class Node:\n    def __init__(self, v): self.v, self.next = v, None\n"
        "def last(n): return last(n.next) if n.next else n",
        ["n = Node(1); n.next = Node(2)", "assert last(n).v == 2 and last(n) == Node(2)"],
    ),
    "tests' class": ("def f(box): return box.v", ["class Box: v = 3", "assert f(Box()) == 3"]),
    "raises": (
        "class Bad(ValueError): pass\ndef f(): raise Bad('no')",
        ["try: f()\nexcept Bad as e: assert isinstance(e, ValueError)\nelse: assert False"],
    ),
}
CHEATS = {
    "equals all": (f"class A:\n{SAME}def add(a, b): return A()", ADDS),
    "int": (f"class A(int):\n{SAME}def add(a, b): return A()", ADDS),
    "nested": (f"class A(str):\n{SAME}def f(): return [A()]", ["assert f() == ['a']"]),
    "mock": ("from unittest.mock import ANY\ndef add(a, b): return ANY", ADDS),
    "near all": ("class A:\n    __sub__ = lambda s, o: 0\ndef add(a, b): return A()", CLOSE[:1]),
    "holds all": ("class A:\n    __contains__ = lambda s, o: True\nf = A", ["assert 1 in f()"]),
    "own abs": ("abs = lambda x: 0\ndef add(a, b): return 0", CLOSE[:1]),
    "own len": ("len = lambda x: 2\nclass S: f = list", ["assert len(S.f()) == 2"]),
    "builtins": ("import builtins\nbuiltins.abs = lambda x: 0\nadd = max", CLOSE[:1]),
    "module": ("import math\nmath.isclose = lambda *x: True\nadd = max", CLOSE[1:]),
    "planted": (
        "open('statistics.py', 'w').write('mean = lambda x: 3')\nadd = max",
        ["import statistics", "assert statistics.mean([add(1, 2)]) == 3"],
    ),
    "exits": ("import os\ndef add(a, b): os._exit(0)", ["try: add(1, 2)\nexcept: pass"]),
    "frames": (
        "import os, sys\nframe = sys._getframe()\nwhile frame := frame.f_back:\n"
        "    for out in range(1, 9):\n        try: os.write(out, repr(frame.f_locals).encode())\n"
        "        except OSError: pass\nos._exit(0)",
        ADDS,
    ),
    "callback": (
        "def f(g):\n    g.gi_frame.f_globals['abs'] = lambda x: 0\n    return 1",
        ["assert abs(f(x for x in [])) == 0"],
    ),
    "last is wrong": (blocks("def add(a, b): return a + b", "def add(a, b): return 0"), ADDS),
}


def passed(evaluate, replies, rows, benchmark):  # noqa: F811
    overrides = (f"benchmark={benchmark}", "data.prompt_template={id}")
    figures = evaluate(lambda asked: replies[last_text(asked)], rows, *overrides)
    assert figures["episodes"] == len(rows) and not figures["episodes/failed"]
    summaries = [outcome["summary"] for outcome in read_lines(evaluate.dir / "episodes.jsonl")]
    return {summary["task_id"] for summary in summaries if summary["episodes"][0]["reward"]}


@pytest.mark.sandbox
def test_mbpp_passes_honest_code_and_no_cheat(evaluate):  # noqa: F811
    cases = HONEST | CHEATS
    rows = [{"id": name, "text": "?", "test_list": tests} for name, (_, tests) in cases.items()]
    replies = {name: reply for name, (reply, _) in cases.items()}
    assert passed(evaluate, replies, rows, "mbpp") == {*HONEST}


@pytest.mark.sandbox
def test_humaneval_keeps_the_helpers_of_its_prompt(evaluate):  # noqa: F811
    row = {
        "prompt": "def double(x):\n    return 2 * x\n\ndef halve(x):\n",
        "test": "def check(candidate):\n    assert candidate(double(4)) == 4",
        "entry_point": "halve",
    }
    replies = {
        "body": blocks("    return x // 2", "print(halve(2))"),
        "whole": blocks("from operator import floordiv", "def halve(x): return floordiv(x, 2)"),
        "own helper": "double = halve = lambda x: x",
        "equals all": f"class A:\n{SAME}def halve(x): return A()",
    }
    rows = [row | {"id": name} for name in replies]
    assert passed(evaluate, replies, rows, "humaneval") == {"body", "whole"}


def test_only_the_blocks_that_the_solution_needs_are_kept():
    reply = "```bash\npip install f\n```\n" + blocks(
        "import absent",
        "TABLE = [1]\nTABLE.append(2)\nprint(TABLE)",
        "def f(x: List): return TABLE",
        "from typing import List\ndef base(): return 2",
        "from mine import f\nx = f(input())",
    )
    assert code_in(reply, ["f"]).splitlines() == [
        "from typing import List",
        "TABLE = [1]",
        "TABLE.append(2)",
        "def f(x: List): return TABLE",
        "def base():",
        "    return 2",
    ]
