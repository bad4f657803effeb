"""What `reward=` names, and what can be checked of it without running a user's code."""

import ast
import difflib
import re
from pathlib import Path

from offbeat.configs.errors import ConfigError, DataError
from offbeat.configs.paths import user_path
from offbeat.rollout.data.tasks import ANSWER_KEYS, Task
from offbeat.rollout.rewards.builtin import BUILTIN_REWARDS, final_answer, is_one_number

_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def split_reward(reward: str) -> tuple[Path, str]:
    file, _, function = reward.rpartition(":")
    return user_path(file).absolute(), function


def check_reward(reward: str, copies: Path | None = None) -> None:
    """With `copies`, check the copy in that folder, which is what will run."""
    if reward in BUILTIN_REWARDS:
        return
    path, function = split_reward(reward)
    if path.suffix != ".py" or not function.isidentifier():
        raise ConfigError(
            f"reward={reward} is unknown. Use {', '.join(BUILTIN_REWARDS)} or FILE.py:FUNCTION."
        )
    path = copies / path.name if copies else path
    try:
        tree = ast.parse(path.read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"reward={reward}: can't read {path}: {error.strerror}.") from None
    except SyntaxError as error:
        raise ConfigError(f"reward={reward}: line {error.lineno}: {error.msg}.") from None
    # Definitions and imports have a `name`, and assignment targets an `id`.
    fields = ("name", "asname", "id")
    names = {str(getattr(node, field, "")) for node in ast.walk(tree) for field in fields}
    if function not in names and "*" not in names:
        close = difflib.get_close_matches(function, names, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ConfigError(f"reward={reward}: {path} defines no {function}.{hint}")


def check_answers(reward: str, task: Task) -> None:
    """A built-in reward must be able to judge every row."""
    if reward not in BUILTIN_REWARDS:
        return
    if not task.answers or not all(final_answer(answer).strip("$ ") for answer in task.answers):
        raise DataError(
            f"{task.place} has no answer, which reward={reward} needs. Fill a column named "
            f"{' or '.join(ANSWER_KEYS)}, or set data.answer_key."
        )
    for answer in task.answers:
        if task.localised and reward != "exact" and _AMBIGUOUS.fullmatch(answer.strip()):
            raise DataError(
                f"{task.place}: in a file with semicolons, {answer} may be a whole number or a "
                "decimal. Write it without a thousands mark, or save the file with commas."
            )
        if reward == "number" and not is_one_number(final_answer(answer)):
            raise DataError(
                f"{task.place}: reward=number needs one number as the answer, written like 1200, "
                f"1,200 or 3.5, not {final_answer(answer)[-60:]!r}. Or use reward=math or exact."
            )
