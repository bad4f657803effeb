"""What a run prints: a live bar on a terminal, and plain lines everywhere."""

import contextlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from offbeat.configs.sections.engine import EngineConfig
from offbeat.configs.sections.staleness import StalenessConfig
from offbeat.configs.text import printable
from offbeat.launch.control.evaluation import Evaluation
from offbeat.launch.control.metrics import Metrics
from offbeat.launch.placement.devices import Placement
from offbeat.launch.preflight import Job
from offbeat.rollout.data.dataset import Dataset
from offbeat.rollout.user_code.named_code import reward_names
from offbeat.trainer.memory.recompute import describe_recompute
from offbeat.trainer.model.adapters import adapter_parameter_count, adapter_targets
from offbeat.trainer.model.checkpoint import parameter_count, skipped_tensors
from offbeat.trainer.model.splits import chunk_layers
from offbeat.trainer.objective.describe import describe

log = logging.getLogger(__name__)


def _number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def _excerpt(text: str, width: int = 100) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 3] + "..."


class Display:
    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, markup=False, emoji=False, highlight=False)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            disable=not stream.isatty(),
        )
        self._task = self._bar.add_task("starting")
        self._steps = 0

    def say(self, text: str) -> None:
        log.info("%s", text)
        self._console.print(printable(text), soft_wrap=True)

    @contextlib.contextmanager
    def running(self, job: Job, step: int) -> Iterator[None]:
        if not self._steps:  # and not again for a restart
            for label, text in _plan(job).items():
                self.say(f"{label:<8}{text}")
        if step:
            self.say(f"resume  from the checkpoint of step {step}")
        self._steps = job.steps
        self._bar.update(self._task, total=self._steps, completed=step)
        with contextlib.nullcontext() if self._bar.disable else self._bar:
            yield

    def step(self, line: Metrics) -> None:
        failed = f"  failed {line['episodes/failed']}" if line["episodes/failed"] else ""
        filtered = f"  filtered {line['groups/filtered']} groups" if line["groups/filtered"] else ""
        masked = f"  masked {line['tokens/masked']} tokens" if line["tokens/masked"] else ""
        skipped = "  skipped: gradient not finite" if line["updates/skipped"] else ""
        self.say(
            f"step {line['step']:>{len(str(self._steps))}}/{self._steps}"
            f"  reward {_number(line['sampled/reward'])}  loss {_number(line['loss'], '+.3f')}"
            f"  entropy {_number(line['entropy'])}  lag {_number(line['lag/max'], 'd')}"
            f"  {_number(line['time/step'], '.1f')} s{filtered}{failed}{masked}{skipped}"
        )
        phase = "finishing" if line["step"] == self._steps else "training"
        self._bar.update(self._task, description=phase, completed=line["step"])

    def evaluation(self, result: Evaluation) -> None:
        passes = [(k, v) for k, v in result.details.items() if k.startswith("pass@")]
        extra = "".join(f"  {k} {_number(v)}" for k, v in passes) if len(passes) > 1 else ""
        if failed := result.details["episodes/failed"]:
            extra += f"  failed {failed}"
        self.say(f"eval {result.set} at version {result.version}: {_number(result.score)}{extra}")

    def summary(self, evaluations: list[Evaluation], model_dir: str) -> None:
        for name in dict.fromkeys(result.set for result in evaluations):
            results = [result for result in evaluations if result.set == name]
            first, last = results[0], results[-1]
            earlier = f"{_number(first.score)} before, " if first.version == 0 else ""
            self.say(f"\nHeld-out score on {name}: {earlier}{_number(last.score)} after")
            before = {example.prompt: example for example in first.examples if earlier}
            for example in last.examples:
                self.say(f"  {_excerpt(example.prompt)}")
                for label, shown in (("before", before.get(example.prompt)), ("after", example)):
                    if shown:
                        self.say(f"    {label:<7}{_excerpt(shown.completion)}  [{shown.reward:g}]")
        self.say(f"\nThe trained model is in {model_dir}")


def _nodes(placement: Placement) -> str:
    engines = [seat for seats in placement.engines for seat in seats]
    roles = {"the learner": placement.learners, "engines": engines, "actors": placement.actors}
    spread = (f"{role} on {len({s.node for s in seats})}" for role, seats in roles.items() if seats)
    return f"{len({seat.node for seat in placement.seats})} through Ray: {', '.join(spread)}"


def _model(job: Job) -> str:
    source = ", dequantised from FP8" if job.architecture.fp8_block else ""
    return f"{job.config.model.path} ({job.architecture.model_type}, {job.dtype}{source})"


def _skipped(names: list[str]) -> str:
    """A multi-token head has hundreds of tensors, so a layer's are counted under its name."""
    counts = Counter(re.sub(r"^(model\.layers\.\d+\.).*", r"\1*", name) for name in names)
    listed = [f"{name} ({count})" if "*" in name else name for name, count in counts.items()]
    return f"{_excerpt(', '.join(listed))}: not trained, synced or exported" if listed else ""


def _learner(job: Job) -> str:
    parallel, train = job.config.parallel, job.config.train
    sizes = {"VPP": parallel.vpp, "CP": parallel.cp, "EP": parallel.ep}
    layout = f"TP{parallel.tp} PP{parallel.pp}{_above_one(sizes)} DP{job.placement.dp}"
    chunks = chunk_layers(job.architecture, parallel)
    is_chosen = train.recompute == "auto" and job.placement.device == "cuda"
    recompute = (describe_recompute(job.recompute) or "no recompute") + " (auto)" * is_chosen
    options = {
        f"layers {'+'.join(map(str, chunks))}": len(set(chunks)) > 1,
        recompute: job.recompute or is_chosen,
        "optimizer offloaded": train.offload_optimizer,
        "fused attention": train.fused_attention,
        f"{train.fp8} FP8": train.fp8,
    }
    in_use = "".join(f", {text}" for text, is_on in options.items() if is_on)
    return f"Megatron {layout} on {job.placement.device}{in_use}"


def _lora(job: Job) -> str:
    lora, model = job.config.lora, job.architecture
    share = adapter_parameter_count(model, lora) / parameter_count(model)
    return (
        f"rank {lora.rank} on {', '.join(adapter_targets(model, lora))}: "
        f"{share:.2%} of the weights, at train.lr={job.config.train.lr:g}"
    )


def _engines(engine: EngineConfig, placement: Placement) -> str:
    count, sizes = len(engine.urls or placement.engines), {"TP": engine.tp, "EP": engine.ep}
    shared = ", sharing the learner's GPUs" if placement.shares_gpus else ""
    if engine.colocate:
        shared = ", colocated and taking turns with the learner"
    return f"{count} {engine.kind}{_above_one(sizes)}{shared}, synced by {placement.transport}"


def _lag(staleness: StalenessConfig) -> str:
    masks = ", older tokens masked" if staleness.overdue == "mask" else ""
    governed = f", less while mismatch/kl is above {staleness.max_kl:g}" if staleness.max_kl else ""
    return f"at most {staleness.max_lag}{masks}{governed}"


def _above_one(sizes: dict[str, int]) -> str:
    return "".join(f" {name}{size}" for name, size in sizes.items() if size > 1)


def _counts(dataset: Dataset, noun: str) -> str:
    sets = [f"{len(tasks)} in {name}" for name, tasks in dataset.eval_sets.items()]
    skipped = [f"{dataset.skipped} skipped as too long"] if dataset.skipped else []
    return ", ".join([f"{len(dataset.train)} {noun} to train on", *sets, *skipped])


def _plan(job: Job) -> dict[str, str]:
    config, placement, dataset = job.config, job.placement, job.dataset
    is_managed = config.backend == "megatron"
    service = f"the Tinker service at {os.environ.get('TINKER_BASE_URL') or 'its default address'}"
    plan = {
        "model": _model(job) if is_managed else config.model.path or "",
        "skipped": _skipped(skipped_tensors(job.model_dir, job.architecture)) if is_managed else "",
        "learner": _learner(job) if is_managed else service,
        "lora": _lora(job) if config.lora.rank else "",
        "loss": describe(config.method, config.train.minibatches),
        "lag": "" if config.method.is_supervised else _lag(config.staleness),
    }
    if dataset is None:
        plan["data"] = (
            f"{job.steps} recorded steps of {config.data.replay} at temperature "
            f"{config.rollout.temperature:g}, with no engine, reward or evaluation"
        )
    elif not config.is_online:
        plan["data"] = f"{_counts(dataset, 'examples')}; no engine, and a score is the negated loss"
    else:
        plan["engines"] = _engines(config.engine, placement) if is_managed else "the same service"
        if config.eval.engines:
            plan["engines"] += f"; {config.eval.engines} of them only for evaluation"
        if job.teacher and not config.method.teacher.url:
            plan["engines"] += "; one of them serves the teacher"
        plan["actors"] = str(len(placement.actors))
        plan["data"] = f"{_counts(dataset, 'tasks')}; reward {', '.join(reward_names(config))}"
        plan["agent"] = config.agent or (f"the environment {config.env}" if config.env else "")
        if dataset.unused_kwargs:
            plan["warning"] = f"the chat template never uses {', '.join(dataset.unused_kwargs)}"
    if config.launcher.kind == "ray":
        plan["nodes"] = _nodes(placement)
    if placement.idle_gpus and not config.launcher.address:
        if config.engine.colocate:
            plan["idle"] = f"{placement.idle_gpus} GPUs. Raise parallel.dp"
        elif config.launcher.kind == "ray":
            plan["idle"] = f"{placement.idle_gpus} GPUs. Raise parallel.dp or engine.count"
    return {label: text for label, text in plan.items() if text} | {"run": str(job.folder.path)}
