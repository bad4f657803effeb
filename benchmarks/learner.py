"""One RL update by the learner, with shared prefixes and without, and by plain transformers.

The tokens are random: groups of answers that follow one prompt, with loss on the answers. Each side
has its own process, tuned as a run's learner is, and the same loss, gradient clipping and fused
AdamW. transformers uses SDPA, and computes logits only for the answers. A CPU computes in float32,
and a GPU in bfloat16 with float32 master weights, for which transformers uses autocast.

On a CPU the sides take turns, a microbatch at a time, so that drifts in its speed slow them alike.
MFU counts the FLOPs of the tokens that a side computes, over the time of its whole update.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from offbeat.configs.compose import compose
from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch.launchers.machine import check_transformer_engine, usable_cores
from offbeat.launch.network import LOOPBACK, collective_env
from offbeat.launch.process_setup import long_lived, prepare_process
from offbeat.launch.roles import cpu_tuning
from offbeat.launch.storage import model_files
from offbeat.rollout.records import Sequence
from offbeat.trainer.flops import peak_flops, training_flops
from offbeat.trainer.model.architecture import read_architecture
from offbeat.trainer.packing import Packer
from tests import direct
from tests.published import CONFIGS

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# One adds the sequences' gradient. The other steps at a learning rate, and gives the norm.
Trainer = tuple[Callable[[list[Sequence]], object], Callable[[float], float]]


@dataclass(frozen=True)
class Work:
    folder: Path
    config: Config
    sequences: list[Sequence]
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def microbatches(self) -> list[list[Sequence]]:
        """Without sharing."""
        tokens = self.config.train.microbatch_tokens or 0
        size = max(1, tokens // len(self.sequences[0].tokens))
        return [self.sequences[at : at + size] for at in range(0, len(self.sequences), size)]


def offbeat(work: Work, share: bool) -> Trainer:
    from offbeat.trainer.world import join_world, split_world

    config, timeout_s = work.config, work.config.run.timeout_s
    join_world(torch.distributed.HashStore(), 0, 1, work.device, timeout_s)
    split_world(config.parallel, config.train.seed, timeout_s)
    from offbeat.trainer.learner import Learner

    train = replace(config.train, share_prefixes=share)
    learner = Learner(work.folder, read_architecture(work.folder), train, work.dtype, work.device)
    update = direct.update_of(learner)
    return (
        lambda batch: update.accumulate([direct.minibatch(batch)], is_last=False),
        lambda lr: update.finish(lr).grad_norms[0],
    )


def transformers(work: Work, share: bool) -> Trainer:
    from transformers import AutoModelForCausalLM

    train, device = work.config.train, work.device
    model = AutoModelForCausalLM.from_pretrained(  # it would fetch kernels from the hub
        work.folder, dtype=torch.float32, attn_implementation="sdpa", use_kernels=False
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW(
        model.parameters(), train.lr, train.betas, weight_decay=train.weight_decay, fused=True
    )
    answer = int(work.sequences[0].arrays["loss_mask"].sum())

    def add_gradient(batch: list[Sequence]) -> None:
        tokens = torch.from_numpy(np.stack([s.tokens for s in batch])).long().to(device)
        arrays = {
            name: torch.from_numpy(np.concatenate([s.trained(name) for s in batch])).to(device)
            for name in ("logprobs", "advantages")
        }
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=answer).logits
        scores = logits.log_softmax(-1, dtype=torch.float32)
        logprobs = scores.gather(2, tokens[:, -answer:, None]).flatten()
        with torch.no_grad():
            scores.exp().mul_(scores).sum(-1)  # the entropy, which our learner reports too
            weights = (logprobs - arrays["logprobs"]).exp().clamp(max=2)
        losses = -weights * arrays["advantages"] * logprobs
        (losses.sum() / (len(work.sequences) * answer)).backward()

    def step(lr: float) -> float:
        optimizer.param_groups[0]["lr"] = lr
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    return add_gradient, step


SIDES = {"shared": offbeat, "not shared": offbeat, "transformers": transformers}


class Side:
    """A trainer and its times. Each lives in a process of its own."""

    def __init__(self, prepare: Callable[[Work, bool], Trainer], work: Work, share: bool) -> None:
        if work.device.type == "cpu":
            cpu_tuning.compute_on_cpu(usable_cores())
        with long_lived():
            self._add_gradient, self._step = prepare(work, share)
        self._work, self._share = work, share
        self._add_gradient(work.microbatches()[0])  # to warm up
        self._step(0.0)
        self._passes_s, self._updates, self._peak_flops = 0.0, [], 0.0

    def add_gradient(self, sequences: list[Sequence]) -> None:
        self._peak_flops = max(self._peak_flops, peak_flops(self._work.device, self._work.dtype))
        start = self._now()
        self._add_gradient(sequences)
        self._passes_s += self._now() - start

    def step(self) -> None:
        start = self._now()
        norm = self._step(self._work.config.train.lr)
        self._updates.append((self._passes_s, self._passes_s + self._now() - start, norm))
        self._passes_s = 0.0

    def peak(self) -> float:
        return self._peak_flops

    def report(self, name: str, peak: float) -> tuple[float, float]:
        """Gives the median seconds of the forward and backward passes, and of a whole update."""
        work = self._work
        passes_s, update_s, _ = map(statistics.median, zip(*self._updates, strict=True))
        tokens = sum(len(sequence.tokens) for sequence in work.sequences)
        (whole,) = Packer(work.sequences, self._share).packs(tokens)
        mfu = training_flops(read_architecture(work.folder), whole) / update_s / peak
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if work.device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated()
        print(
            f"{name:<13}{passes_s:7.2f} s forward and backward,{update_s:7.2f} s an update, "
            f"{tokens / update_s:,.0f} tokens/s, {mfu:.0%} MFU, {peak_bytes / 1e9:.1f} GB, "
            f"first gradient norm {self._updates[0][2]:.5g}",
            flush=True,
        )
        return passes_s, update_s

    def _now(self) -> float:
        if self._work.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _call(method: Callable[..., Any], *args: Any) -> Any:
    """On this process's side, which the first call makes."""
    global _side
    if method is not Side:
        return method(_side, *args)
    _side = Side(*args)


def measure(names: list[str], work: Work, rounds: int) -> dict[str, tuple[float, float]]:
    """These sides take turns, and so are all in memory at once."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        unshared = [name for name in names if name != "shared"]

        def call(name: str, *args: Any) -> Any:
            return pools[name].submit(_call, *args).result()

        for name in names:
            call(name, Side, SIDES[name], work, name == "shared")
        for _ in range(rounds):
            for index, microbatch in enumerate(work.microbatches()):
                if "shared" in names and index % 3 == 0:  # its whole update is one turn
                    call("shared", Side.add_gradient, work.sequences)
                    call("shared", Side.step)
                for name in unshared:
                    call(name, Side.add_gradient, microbatch)
            for name in unshared:
                call(name, Side.step)
        peak = max(call(name, Side.peak) for name in names)
        return {name: call(name, Side.report, name, peak) for name in names}


def compare(work: Work, rounds: int, apart: bool) -> None:
    times = {}
    for names in [[name] for name in SIDES] if apart else [[*SIDES]]:
        times |= measure(names, work, rounds)
    (shared_passes_s, _), (passes_s, update_s), (_, their_update_s) = times.values()
    print(f"Sharing makes the passes {passes_s / shared_passes_s:.2f} times as fast.")
    print(f"Without it, offbeat runs at {their_update_s / update_s:.2f} times transformers.")


def save_random_model(folder: Path) -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**CONFIGS["Qwen/Qwen3-0.6B"])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def random_groups(
    groups: int, answers: int, prompt_tokens: int, answer_tokens: int, vocab_size: int
) -> list[Sequence]:
    rng, length = np.random.default_rng(0), prompt_tokens + answer_tokens
    tokens = rng.integers(vocab_size, size=(groups, answers, length), dtype=np.int32)
    tokens[:, :, :prompt_tokens] = tokens[:, :1, :prompt_tokens]
    common = {
        "loss_mask": np.arange(length) >= prompt_tokens,
        "logprobs": np.full(length, -math.log(vocab_size), np.float32),
    }
    return [
        Sequence(row, common | {"advantages": np.full(length, rng.normal(), np.float32)})
        for row in tokens.reshape(-1, length)
    ]


def main() -> None:
    prepare_process()
    cpu_tuning.before_torch()  # for the sides' processes
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.update(collective_env(LOOPBACK))
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help="keys of train, as train.fused_attention=true")
    parser.add_argument(
        "--model",
        default=CPU_MODEL if device.type == "cpu" else None,
        help="a hub name or a folder; on a GPU, by default random weights of Qwen3-0.6B's shape",
    )
    parser.add_argument("--groups", type=int, default=1, help="in an update")
    parser.add_argument("--answers", type=int, default=8, help="in a group")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--answer-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1, help="updates of each side, at least")
    parser.add_argument(
        "--apart",
        action=argparse.BooleanOptionalAction,
        default=device.type == "cuda",
        help="run one side after another, in a third of the memory; the default on a GPU",
    )
    args = parser.parse_args()
    sizes = args.groups, args.answers, args.prompt_tokens, args.answer_tokens
    if min(*sizes, args.rounds) < 1:
        parser.error("Each number must be 1 or more.")
    if others := [override for override in args.overrides if not override.startswith("train.")]:
        parser.error(f"{others[0]} has no effect here. Give only keys of train.")

    with tempfile.TemporaryDirectory() as scratch:
        try:
            config = compose(["model.path=-", "data.train=-", *args.overrides])
            check_transformer_engine(config.train, device.type)
            files = model_files.SMALL_FILES + model_files.WEIGHT_FILES
            folder = args.model and model_files.fetch(args.model, files)
            folder = folder or save_random_model(Path(scratch))
            sequences = random_groups(*sizes, read_architecture(folder).vocab_size)
        except ConfigError as error:
            parser.error(str(error))
        compare(Work(folder, config, sequences, device), args.rounds, args.apart)


if __name__ == "__main__":
    main()
