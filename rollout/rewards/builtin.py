"""The built-in rewards. Each compares the reply, without its reasoning, with one answer."""

import re
from collections.abc import Callable
from decimal import Decimal

THINK_START, THINK_END = "<think>", "</think>"

# A minus sign after a digit or letter is a dash, and a comma groups thousands only in threes.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-\\?[$€£]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
)


def without_reasoning(completion: str) -> str:
    """What follows the last closed reasoning block. Reasoning that never ends is no reply."""
    return completion.rpartition(THINK_END)[2].partition(THINK_START)[0]


def final_answer(answer: str) -> str:
    """GSM8K and its kin put the answer after the working and `####`."""
    return answer.rpartition("####")[2].strip()


def numbers_in(text: str) -> list[Decimal]:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    return [
        Decimal(("-" if minus else "") + digits.replace(",", "") + exponent)
        for minus, digits, exponent in _NUMBER.findall(text)
    ]


def number(reply: str, answer: str) -> bool:
    return numbers_in(reply)[-1:] == numbers_in(final_answer(answer))


def exact(reply: str, answer: str) -> bool:
    return reply.strip() == final_answer(answer)


def math(reply: str, answer: str) -> bool:
    from math_verify import parse, verify

    answer = final_answer(answer)
    # math-verify finds LaTeX only between delimiters, and data sets often give it bare.
    delimited = re.search(r"\\boxed|(?<!\\)\$.*\$|\\\[|\\\(", answer)
    expected = parse(answer if delimited else f"${answer}$")
    if not expected:
        raise ValueError(f"math-verify can't read the answer {answer!r}")
    return bool(verify(expected, parse(reply)))


BUILTIN_REWARDS: dict[str, Callable[[str, str], bool]] = {
    "number": number,
    "exact": exact,
    "math": math,
}
