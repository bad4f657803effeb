"""Check all that can be checked before a process starts, cheapest first."""

import functools
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch import model_files
from offbeat.launch.control.replay import check_recording
from offbeat.launch.launchers.machine import check_sglang, this_machine
from offbeat.launch.launchers.placement import Placement, Ranks, check_memory, place
from offbeat.launch.process_setup import import_tokenizers_only
from offbeat.launch.run_folder import RunFolder
from offbeat.rollout.data.dataset import Dataset, TaskLimits, load_dataset
from offbeat.rollout.data.prompts import Prompter
from offbeat.rollout.rewards.spec import check_answers, check_reward
from offbeat.trainer.model.architecture import (
    Architecture,
    check_pipeline_parallel,
    check_tensor_parallel,
    read_architecture,
)
from offbeat.trainer.model.checkpoint import locate_tensors, parameter_count


@dataclass(frozen=True)
class Job:
    """A config that has passed every check, with all that follows from it."""

    config: Config
    folder: RunFolder
    model_dir: Path
    architecture: Architecture
    dtype: str
    placement: Placement
    dataset: Dataset | None  # None in a replay
    recorded_groups: list[int]  # in a replay, how many each step has

    @property
    def steps(self) -> int:
        """A recording may end before `train.steps`, which still shapes the learning rate."""
        return len(self.recorded_groups) or self.config.train.steps


def preflight(config: Config, ranks: Ranks | None = None) -> Job:
    assert config.model.path is not None
    path = config.model.path
    folder = RunFolder.named(config.run.dir)
    folder.check_unused()
    config = replace(config, run=replace(config.run, dir=str(folder.path)))
    recorded_groups: list[int] = []
    if config.data.replay:
        config, recorded_groups = check_recording(config)
    else:
        check_reward(config.reward)

    model_dir = model_files.fetch(path, model_files.SMALL_FILES)
    architecture = read_architecture(model_dir)
    check_tensor_parallel(architecture, "parallel.tp", config.parallel.tp)
    check_tensor_parallel(architecture, "engine.tp", config.engine.tp)
    check_pipeline_parallel(architecture, config.parallel.pp)
    machine = this_machine()
    placement = place(config, machine, ranks)
    dtype = config.model.dtype
    if dtype == "auto":
        dtype = "bfloat16" if placement.device == "cuda" else "float32"
    parameters = parameter_count(architecture)
    check_memory(config, machine, placement, parameters, model_files.BYTES_PER_ELEMENT[dtype])
    if config.engine.kind == "sglang" and placement.engine_gpus:
        check_sglang(config.engine, placement)

    dataset = None if config.data.replay else _checked_dataset(config, model_dir, architecture)
    if not (model_dir / "model.safetensors").exists():
        model_dir = model_files.fetch(path, model_files.WEIGHT_FILES)
    locate_tensors(model_dir, architecture)
    return Job(config, folder, model_dir, architecture, dtype, placement, dataset, recorded_groups)


def _checked_dataset(config: Config, model_dir: Path, model: Architecture) -> Dataset:
    lengths = {"rollout": config.rollout.max_new_tokens, "eval": config.eval.max_new_tokens or 0}
    context = model.max_position_embeddings
    for section, tokens in lengths.items():
        if tokens >= context:
            raise ConfigError(
                f"{section}.max_new_tokens={tokens} leaves no room for a prompt in the model's "
                f"context of {context} tokens. Lower it."
            )
    check = functools.partial(check_answers, config.reward)
    longest = max(lengths, key=lengths.__getitem__)
    limits = TaskLimits(
        context, lengths[longest], model.vocab_size, check, f"{longest}.max_new_tokens"
    )
    import_tokenizers_only()
    return load_dataset(config.data, Prompter(model_dir, config.data.chat_template_kwargs), limits)
