"""How the built-in rewards find a chosen letter or a block of code in a reply."""

import pytest

from offbeat.rollout.rewards.choice import chosen_letter
from offbeat.rollout.rewards.code_blocks import code_in


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("B", "B"),
        ("(C) since", "C"),
        ("A. Paris", "A"),
        ("The answer is A.", "A"),
        ("Answer: A\nNo.\n**Answer:** D", "D"),
        (r"so \boxed{\text{B}}", "B"),
        ("The answer is B because", "B"),
        ("The answer is A since", "A"),
        ("A cat is no answer", None),
        ("Answer: I think so", None),
        ("Answer: Both", None),
    ],
)
def test_the_chosen_letter(reply, letter):
    assert chosen_letter(reply) == letter


@pytest.mark.parametrize(
    "reply",
    [
        "def f(): pass\n",
        "Here: ```python\ndef f(): pass\n```\nDone",
        "```py\ndef f(): 0\n```\nNo:\n```\ndef f(): pass\n```\n```python\ndef test_f(): f()\n```",
        "```python\ndef f(): pass\n",
    ],
)
def test_the_code_of_a_reply(reply):
    assert code_in(reply, ["f"]) == "def f(): pass\n"
