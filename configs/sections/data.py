"""The `data` section: the tasks, and how their rows become prompts."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from offbeat.configs.sections.base import Count, Number, Positive, Section, Share, Text

Sources = Text | Annotated[list[Text], Meta(min_length=1)]


class DataConfig(Section, frozen=True):
    train: Sources | dict[Text, Sources] | None = None
    """A source, a list of them, or a mapping from set name to sources. Data smaller than a batch
    repeats. Default: required."""
    weights: dict[Text, Positive] = field(default_factory=dict)
    """A weight for each named set, to [mix them](data-and-rewards.md#several-sets)."""
    rewards: dict[Text, Text] = field(default_factory=dict)
    """A mapping from set name to that set's own reward."""
    eval: Text | list[Text] | dict[Text, Sources] | None = None
    """A source, a list with one set for each, or a mapping from set name to sources."""
    eval_fraction: Share = 0.0
    """Share of the training prompts to hold out, as the set `held_out`."""
    eval_split: Literal["hash", "sample"] = "hash"
    """How they are chosen. With `hash`, each prompt decides for itself, so other rows may come and
    go. `sample` draws an exact count. A stored run keeps its own."""
    prompt_key: Text | None = None
    """The prompt's column. Default: found."""
    answer_key: Text | None = None
    """The answer's column. Default: found."""
    multiple_choice: bool = False
    """Add the row's [options](data-and-rewards.md#columns) to its prompt, and make the answer a
    letter."""
    system_prompt: str | None = None
    """Added to prompts that have no system message."""
    prompt_template: Text | None = None
    """Text with `{prompt}` or other `{column}` fields, for the last message."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Passed to the chat template."""
    max_prompt_tokens: Count | None = None
    """Skip and count longer prompts, or for SFT and DPO, longer examples."""
    shuffle: bool = True
    """Shuffle the tasks in each epoch."""
    replay: Text | None = None
    """An earlier run's folder, to [train on again](run-folder.md#replay)."""
    min_reward: Number = 1.0
    """Of the episodes that `method=sft` [takes from a run](methods.md#supervised-fine-tuning)."""
