"""The rewards `number`, `exact` and `math`. Each compares a reply with one right answer."""

import functools
import re

from offbeat.rollout.data.messages import THINK_END, THINK_START
from offbeat.rollout.rewards.expressions import EXPRESSIONS, WORDS
from offbeat.rollout.rewards.final_answer import LONGEST_ANSWER, final_answers, has_box
from offbeat.rollout.rewards.quantities import Quantity, quantity, same_quantity
from offbeat.rollout.rewards.spelling import SHORT_UNIT, bare, plain, with_digits

_ABOUT = re.compile(r"≈|\\approx")
_JOINED_UNIT = re.compile(rf"(?<=\d){SHORT_UNIT}\Z")  # the "km" of "5km"
_WORD = re.compile("[A-Z][a-z]+|yes|no|true|false")  # an answer that is a word, and no formula


def without_reasoning(completion: str) -> str:
    """The text after the last closed reasoning block. Reasoning that never ends is dropped."""
    completion = completion.replace("<|channel|>analysis<|message|>", THINK_START)  # GPT-OSS's
    completion = completion.replace("<|channel|>final<|message|>", THINK_END)
    return completion.removesuffix("<|return|>").rpartition(THINK_END)[2].partition(THINK_START)[0]


def final_answer(answer: str) -> str:
    """A row's answer without its working, which GSM8K and similar sets put before `####`."""
    return answer.rpartition("####")[2].strip()


@functools.lru_cache(maxsize=256)
def expected_number(answer: str) -> Quantity | None:
    """A row's answer as a number. Words, a currency or a unit may stand around it."""
    if len(answer := final_answer(answer)) > LONGEST_ANSWER:
        return None
    text = re.sub(r"\A[A-Za-z ]+[ :=] ?", "", bare(plain(answer)))  # without "x =" or "It is"
    return quantity(text) or (None if text.endswith("m") else quantity(_JOINED_UNIT.sub("", text)))


def number(reply: str, answer: str) -> bool:
    if (expected := expected_number(answer)) is None:
        return False
    offered = final_answers(plain(with_digits(reply)), EXPRESSIONS)
    given = [quantity(_JOINED_UNIT.sub("", _result(bare(text)))) for text in offered]
    return bool(given) and all(one and same_quantity(one, expected) for one in given)


def exact(reply: str, answer: str) -> bool:
    return reply.strip() == final_answer(answer)


def math(reply: str, answer: str) -> bool:
    gold = plain(final_answer(answer))
    is_worked = has_box(gold) or len(gold) > LONGEST_ANSWER
    parts = final_answers(gold, EXPRESSIONS) if is_worked else EXPRESSIONS.enclosed(gold)
    if not (expected := ", ".join(dict.fromkeys(map(bare, parts)))):
        raise ValueError(f"reward=math can't read the answer {answer!r:.200}")
    is_text = "\\text" in gold and re.fullmatch("[a-z]{2,}", expected)
    is_word = _WORD.fullmatch(expected) or is_text
    reply = with_digits(reply) if quantity(expected) else reply
    offered = final_answers(plain(reply), WORDS if is_word else EXPRESSIONS)
    given = [*dict.fromkeys(map(bare, offered))]
    if not given or len(together := ", ".join(given)) > LONGEST_ANSWER:
        return False
    # Several values are right together if the answer is a list, such as an equation's roots.
    if len(given) > 1 and re.search(r",|\\pm|\\cup", expected) and _same(together, expected):
        return True
    return all(_same(one, expected) for one in given)


def _same(given: str, expected: str) -> bool:
    if _spelling(given) == _spelling(expected):
        return True
    gold = quantity(expected)
    if len(sides := _ABOUT.split(given)) > 1:  # an exact value, and then a rounded one
        wants_digits = re.fullmatch(r"[-\d.,]+", expected) or not re.search(r"\d|\\", sides[0])
        given = sides[-1 if wants_digits else 0].strip()
    if gold and (guess := quantity(_result(given))):
        return same_quantity(guess, gold)
    from offbeat.rollout.rewards.formulas import same_formula  # it loads math-verify and SymPy

    return same_formula(given if "=" in expected else _result(given), expected)


def _result(text: str) -> str:
    """The last side of an equation. Several equations, such as "x=1, y=2", stay whole."""
    if re.search(r"[=≈].*(?:, |;|,\D|\\\\).*=|[<>!]=", text):
        return text
    side = re.split(r"=|≈|\\approx", text)[-1].strip()
    return side[1:-1] if re.fullmatch(r"\([^(),]*\)|\{[^{},]*\}", side) else side


def _spelling(text: str) -> str:
    """The text without spaces, a word's capitals or an option's brackets, none of which count."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    return re.sub(r"\A\(([A-Z])\)\Z", r"\1", text.lower() if text.isalpha() and text[1:] else text)


def none(completion: str, task: object) -> float:
    """`reward=none`: always 0, for prompts without answers, as in distillation."""
    return 0.0


BUILTIN_REWARDS = {grade.__name__: grade for grade in (number, exact, math)}
