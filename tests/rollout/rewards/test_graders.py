"""The rewards that find a reply's final answer. The replies are model-written and model-labelled.

`hard.jsonl` has cases that were written to trip the graders. Each other file was written in the
styles of reasoning models, before the graders ran on it.
"""

import random
import subprocess
import sys

import pytest

from offbeat import DataError
from offbeat.configs.sections.data import DataConfig
from offbeat.rollout.data.tasks import make_task
from offbeat.rollout.rewards import final_answer
from offbeat.rollout.rewards.builtin import math, number
from offbeat.rollout.rewards.choice import chosen_letter
from tests.commands.test_eval import SHARED, shared_rows
from tests.rollout.rewards.test_rewards import call, load
from tests.support.running import ROOT, read_lines

FILES = [
    *sorted((ROOT / "tests/rollout/replies").glob("*.jsonl")),
    SHARED.parent / "faults/graders.jsonl",
]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_replies_get_their_labels(path):
    if not path.exists():
        pytest.skip(f"{path.name} is not beside the repository")
    rows = read_lines(path)
    scorers = {name: load(name)[0] for name in {row["reward"] for row in rows}}
    misgraded = [
        row
        for row in rows
        if scorers[row["reward"]](call(row["reply"], row["answer"])) != row["right"]
    ]
    assert rows and misgraded == []


@pytest.mark.parametrize("grade", [number, math])
def test_each_gsm8k_solution_earns_its_own_answer_and_no_other(grade):
    _, rows = shared_rows("gsm8k/test.jsonl")
    answers = [row["answer"] for row in rows]
    assert sum(grade(answer, answer) for answer in answers) == 1319
    assert not any(grade(answer, f"{answer}1") for answer in answers if answer[-4:-3] != ",")


@pytest.mark.parametrize(
    ("reply", "meant"),
    [
        ("The largest number is 72.", "72"),
        ("72 is the largest", "72"),
        ("The largest of 44, 72 and 71 is 72", "72"),
        ("72 is the largest of 44, 72 and 71.", "72"),
        ("Among 44, 72, and 71, 72 is the largest", "72"),
        ("72 is larger than 71", "72"),
        ("The largest number is 72, followed by 71", "72"),
        ("The largest number is 72. It is greater than 44", "72"),
        ("The largest number is 72. The other two, 44 and", "72"),
        ("The largest number is 72.\n\nHere's why:\n\n1.", "72"),
        ("72\n\nExplanation: it is greater than 44 and", "72"),
        ("The largest number among 44, 72, and 71 is", None),
        ("The largest of the three numbers is", None),
        ("44, 72 or 71", None),
    ],
)
def test_the_quickstarts_short_and_cut_replies(reply, meant):
    earned = [answer for answer in ("44", "72", "71", "1", "3") if number(reply, answer)]
    assert earned == ([meant] if meant else [])


@pytest.mark.parametrize("reward", ["number", "math", "exact"])
def test_a_list_of_numbers_is_one_answer(reward):
    scorer, _ = load(reward)
    assert not scorer(call("5", [4, 5, 6]))
    assert scorer(call("5", ["4", "5"])) and scorer(call("5", [5, None]))
    assert scorer(call(r"\boxed{[4, 5, 6]}" if reward == "math" else "[4, 5, 6]", [4, 5, 6])) == (
        reward != "number"
    )
    assert call("", [[1, 2.0], [3]]).task.answers == ["[[1, 2], [3]]"]


def test_no_reply_earns_two_answers_or_raises():
    """A reward that fails leaves its episode out, and so would never punish the reply."""
    pieces = [r"\boxed{", "}", "{", "$", "<answer>", "</answer>", "Answer: ", "####", " or ", ", "]
    pieces += [*"123()^/-=.\n%é²½", " ", "**", r"\frac", r"\text{", '"answer": ', "A", "B", " is "]
    rng = random.Random(0)
    for _ in range(2000):
        reply = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        assert sum(number(reply, answer) for answer in "123") <= 1, reply
        assert chosen_letter(reply) in (None, "A", "B"), reply


@pytest.mark.parametrize(
    "piece", [r"\boxed{", r"\boxed{1} ", "Answer: ", "<answer>", "1+", "(", "$"]
)
def test_a_long_reply_has_no_more_read_than_a_short_one(piece, monkeypatch):
    read, counts = final_answer._read_mark, []

    def counted(*arguments):
        counts[-1] += 1
        return read(*arguments)

    monkeypatch.setattr(final_answer, "_read_mark", counted)
    for repeats in (2_000, 20_000):
        counts.append(0)
        assert not number(piece * repeats, "7")
    assert counts[0] == counts[1] <= 64


def test_number_loads_no_algebra():
    code = (
        "import sys; from offbeat.rollout.rewards.builtin import number\n"
        r"assert number(r'\boxed{\frac{3}{4}}', '0.75')"
        "\nassert not {'math_verify', 'sympy'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def options_of(**row):
    task = make_task("here", {"question": "q", **row}, 0, DataConfig(multiple_choice=True))
    return task.prompt.removeprefix("q\n\n"), task.answers


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_an_empty_option_hides_no_other(empty):
    shown = "A. w\nB. x\nD. z"
    assert options_of(A="w", B="x", C=empty, D="z", answer="A") == (shown, ["A"])
    assert options_of(choices=["w", "x", empty, "z"], answer=3) == (shown, ["D"])
    assert options_of(A="w", B=0, C=empty, X="other", answer="B") == ("A. w\nB. 0", ["B"])
    wrong = {"incorrect_answer_1": empty, "incorrect_answer_2": "x", "incorrect_answer_3": "z"}
    assert len(options_of(correct_answer="w", **wrong)[0].splitlines()) == 3
    with pytest.raises(DataError, match="the answer is C, and that option is empty"):
        options_of(A="w", B="x", C=empty, D="z", answer="C")
