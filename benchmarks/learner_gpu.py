"""Tokens/s, MFU and peak memory of the learner and of plain transformers, on one RL update.

The model has Qwen3-0.6B's shape and random weights. The sequences are random, so they share no
prefix, and every token but the first carries loss. Each side has its own process, the same
microbatches and loss, bfloat16 compute with float32 master weights, gradient clipping and fused
AdamW. transformers uses autocast and SDPA. Without a GPU, a small shape runs in float32.

MFU is FLOPs a second over the GPU's dense bfloat16 peak. A token counts as 6*N + 6*L*S*Q FLOPs:
N weights in matrices, the output layer's included, and causal attention in L layers over S tokens
with queries of width Q. Work that is done twice counts once.
"""

import argparse
import functools
import math
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from offbeat.configs.compose import compose
from offbeat.configs.errors import ConfigError
from offbeat.configs.schema import Config
from offbeat.launch.launchers.machine import check_transformer_engine
from offbeat.launch.network import LOOPBACK, collective_env
from offbeat.launch.process_setup import prepare_process
from offbeat.rollout.records import Sequence
from offbeat.trainer.model.architecture import Architecture, read_architecture
from offbeat.trainer.model.checkpoint import layer_shapes
from offbeat.trainer.objective.policy import policy_loss
from tests.published import CONFIGS

GOAL = "40% MFU and 1.5 times transformers, on one H100 at 4096 tokens"
WARMUP_STEPS = 3
CPU_SHAPE = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 384}
CPU_SHAPE |= {"vocab_size": 1024, "bos_token_id": None, "eos_token_id": None}
# Dense bfloat16, by the first of these that the device's name holds.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}

Step = Callable[[], float]  # makes one update, and gives the gradient's norm


@dataclass(frozen=True)
class Work:
    folder: Path
    config: Config
    sequences: list[Sequence]
    device: torch.device
    steps: int


@dataclass(frozen=True)
class Measured:
    step_s: float
    peak_bytes: int
    first_grad_norm: float


def offbeat_step(work: Work) -> Step:
    from offbeat.trainer.world import join_world, split_world

    config, timeout_s = work.config, work.config.run.timeout_s
    join_world(torch.distributed.HashStore(), 0, 1, work.device, timeout_s)
    split_world(config.parallel, config.train.seed, timeout_s)
    from offbeat.trainer.learner import Learner

    dtype = torch.bfloat16 if work.device.type == "cuda" else torch.float32
    learner = Learner(work.folder, read_architecture(work.folder), config.train, dtype, work.device)
    loss = functools.partial(policy_loss, method=config.method)

    def step() -> float:
        learner.forward_backward(work.sequences, loss, temperature=1.0)
        return learner.optim_step(config.train.lr)

    return step


def transformers_step(work: Work) -> Step:
    from transformers import AutoModelForCausalLM

    train, device, sequences = work.config.train, work.device, work.sequences
    model = AutoModelForCausalLM.from_pretrained(  # it would fetch kernels from the hub
        work.folder, dtype=torch.float32, attn_implementation="sdpa", use_kernels=False
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW(
        model.parameters(), train.lr, train.betas, weight_decay=train.weight_decay, fused=True
    )
    length = len(sequences[0].tokens)
    size = max(1, (train.microbatch_tokens or 0) // length)

    def summed_loss(batch: list[Sequence]) -> torch.Tensor:
        tokens = torch.from_numpy(np.stack([s.tokens for s in batch])).long().to(device)
        arrays = {
            name: torch.from_numpy(np.concatenate([s.trained(name) for s in batch])).to(device)
            for name in ("logprobs", "advantages")
        }
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens, use_cache=False).logits
        scores = logits.log_softmax(-1, dtype=torch.float32)
        logprobs = scores.gather(2, tokens.roll(-1, 1)[..., None])[:, :-1].flatten()
        with torch.no_grad():
            entropy = -scores.exp().mul_(scores).sum(-1)[:, :-1].flatten()
        return policy_loss(logprobs, entropy, arrays, work.config.method)[0].sum()

    def step() -> float:
        for start in range(0, len(sequences), size):
            loss = summed_loss(sequences[start : start + size])
            (loss / (len(sequences) * (length - 1))).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    return step


def measure(prepare: Callable[[Work], Step], work: Work) -> Measured:
    step, on_gpu = prepare(work), work.device.type == "cuda"
    norms, seconds = [], []
    for _ in range(WARMUP_STEPS + work.steps):
        start = time.perf_counter()
        norms.append(step())
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident
    return Measured(statistics.median(seconds[WARMUP_STEPS:]), peak, norms[0])


def save_random_model(folder: Path, changes: Mapping[str, int | None]) -> Architecture:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**CONFIGS["Qwen/Qwen3-0.6B"] | dict(changes))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return read_architecture(folder)


def random_sequences(count: int, length: int, vocab_size: int) -> list[Sequence]:
    rng = np.random.default_rng(0)
    return [
        Sequence(
            rng.integers(vocab_size, size=length, dtype=np.int32),
            {
                "loss_mask": np.arange(length) > 0,
                "logprobs": np.full(length, -math.log(vocab_size), np.float32),
                "advantages": np.full(length, rng.normal(), np.float32),
            },
        )
        for _ in range(count)
    ]


def flops_per_token(model: Architecture, length: int) -> int:
    layers, queries = model.num_hidden_layers, model.num_attention_heads * model.head_dim
    layer = sum(math.prod(shape) for shape in layer_shapes(model, 0).values() if len(shape) == 2)
    return 6 * (layers * layer + model.vocab_size * model.hidden_size + layers * length * queries)


def report(results: dict[str, Measured], tokens: int, flops: int, tflops: float | None) -> None:
    print(f"{'':<14}{'tokens/s':>10}{'MFU':>8}{'peak GB':>9}{'first gradient norm':>21}")
    for name, result in results.items():
        rate = tokens / result.step_s
        mfu = f"{rate * flops / (tflops * 1e12):.1%}" if tflops else "-"
        print(
            f"{name:<14}{rate:>10,.0f}{mfu:>8}{result.peak_bytes / 1e9:>9.1f}"
            f"{result.first_grad_norm:>21.5g}"
        )
    speedup = results["transformers"].step_s / results["offbeat"].step_s
    print(f"offbeat runs at {speedup:.2f} times transformers. The goal is {GOAL}.")
    if not tflops:
        print("MFU needs this device's --peak-tflops.")


def main() -> None:
    prepare_process()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ.update(collective_env(LOOPBACK))
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", help="keys of train, as train.fused_attention=true")
    parser.add_argument("--tokens", type=int, default=4096 if on_gpu else 64, help="of a sequence")
    parser.add_argument("--sequences", type=int, default=16 if on_gpu else 4, help="in an update")
    parser.add_argument("--steps", type=int, default=5, help="updates that are timed")
    parser.add_argument("--peak-tflops", type=float, help="dense bfloat16; known for some GPUs")
    args = parser.parse_args()
    if args.tokens < 2 or min(args.sequences, args.steps) < 1:
        parser.error("Give 2 or more --tokens, and 1 or more --sequences and --steps.")
    if others := [override for override in args.overrides if not override.startswith("train.")]:
        parser.error(f"{others[0]} has no effect here. Give only keys of train.")
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    base = ["model.path=-", "data.train=-", f"train.microbatch_tokens={2 * args.tokens}"]
    try:
        config = compose([*base, *args.overrides])
        check_transformer_engine(config.train, device.type)
    except ConfigError as error:
        parser.error(str(error))

    name = torch.cuda.get_device_name(device) if on_gpu else "a CPU"
    known = next((tflops for part, tflops in PEAK_TFLOPS.items() if part in name), None)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(Path(folder), {} if on_gpu else CPU_SHAPE)
        flops = flops_per_token(model, args.tokens)
        print(
            f"On {name}: {model.num_hidden_layers} layers of width {model.hidden_size}, "
            f"{args.sequences} sequences of {args.tokens} tokens, {flops / 1e9:.3g} GFLOP a token"
        )
        sequences = random_sequences(args.sequences, args.tokens, model.vocab_size)
        work = Work(Path(folder), config, sequences, device, args.steps)
        for side, prepare in (("offbeat", offbeat_step), ("transformers", transformers_step)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[side] = process.submit(measure, prepare, work).result()
    report(results, args.sequences * args.tokens, flops, args.peak_tflops or known)


if __name__ == "__main__":
    main()
