"""Compares two formulas with math-verify, after the answer has been found in the reply."""

import functools
import itertools
import math
import re
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

_MOST_NESTING = 12
_MOST_DIGITS = 20_000
_HIGHEST_DEGREE = 200
_UNSOLVED = (sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Derivative)
_BASE = re.compile(r"\A\d+_\{?(\d+)")  # as in 52_8, which math-verify reads as 52
# Units are gone already. math-verify's own list would read 2ab and "5 million" as 2 and 5.
_LATEX = LatexExtractionConfig(
    normalization_config=NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none"
    )
)


def same_formula(given: str, expected: str) -> bool:
    if len({*_BASE.findall(given), *_BASE.findall(expected)}) > 1:
        return False
    gold, guess = _parsed(expected), _parsed(given)
    if gold is None or guess is None:
        return False
    if guess.has(*_UNSOLVED) and not gold.has(*_UNSOLVED):  # the question, repeated
        return False
    if None in (zeros := [_leading_zeros(gold), _leading_zeros(guess)]):
        return False
    # math-verify rounds to a fixed number of places, so small numbers need more of them.
    more = max(count or 0 for count in zeros)
    return bool(verify(gold, guess, 6 + more, 15 + more, allow_set_relation_comp=True))


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    depths = itertools.accumulate((char in "({[") - (char in ")}]") for char in text)
    if max(depths, default=0) > _MOST_NESTING or re.search(r"(?<![\^_])\d \d", text):
        return None
    text = re.sub(r"(?<=\d)[eE]([-+]?\d+)", r" \\times 10^{\1}", text)  # 2e5
    text = re.sub(r"(?<!\\)\b(pi|sin|cos|tan|log|ln|exp)\b|(?<=\d)(pi)\b", r"\\\g<0>", text)
    text = re.sub(r"\\?sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", text)  # sqrt(2)
    # The parser takes 2(3) for a mixed number, and adds the two.
    text = re.sub(r"(?<![\w^{])(\(?\d+\)?) ?(?=\([\d/]+\))", r"\1 \\cdot ", text)
    found = parse(f"$${text}$$", [_LATEX], "no_fallback", "first_match")
    return found[0] if found else None


def _leading_zeros(formula: Any) -> int | None:
    """The zeros after the point in its smallest constant. None if a part is too big to compute."""
    zeros = 0
    roots = list(formula) if isinstance(formula, sympy.MatrixBase) else [formula]
    for part in itertools.chain.from_iterable(map(sympy.postorder_traversal, roots)):
        if isinstance(part, sympy.Pow) and (size := _log_size(part.exp)) is not None:
            limit = _MOST_DIGITS if part.base.is_number or part.base.is_Atom else _HIGHEST_DEGREE
            if size > math.log10(limit):
                return None
        elif isinstance(part, sympy.Function) and any(
            (_log_size(argument) or 0) > math.log10(_MOST_DIGITS)
            for argument in part.args
            if not isinstance(part, sympy.log | sympy.floor | sympy.ceiling | sympy.Abs)
        ):
            return None
        if (size := _log_size(part)) is not None:
            if abs(size) > _MOST_DIGITS:
                return None
            zeros = max(zeros, math.floor(-size) - 1)
    return zeros


def _log_size(part: Any) -> float | None:
    """The base-10 logarithm of a constant's size. None for zero, infinity and all else."""
    if not (isinstance(part, sympy.Expr) and part.is_number) or part.has(*_UNSOLVED):
        return None
    try:
        size = abs(part.evalf(5, strict=True))
        return float(sympy.log(size)) / math.log(10) if size.is_Float and size else None
    except (ArithmeticError, TypeError, ValueError, AttributeError):
        return None
