"""Time one RL update by the learner, with and without shared prefixes, and by transformers.

The tokens are random: groups of answers that follow one prompt, with loss on the answers. Each of
the three trainers, or sides, has its own process, which is tuned as a run's learner is.
benchmarks/sides.py says how each side is set up.

On a CPU the sides alternate by microbatch, so that drifts in the CPU's speed slow them alike.
MFU counts the FLOPs of the tokens that a side computes, over the time of its whole update.
"""

import argparse
import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import sides
from benchmarks.sides import Figures, Side, Work, call_side
from offbeat.configs.errors import ConfigError
from offbeat.trainer.model import model_files
from offbeat.trainer.model.architecture import read_architecture
from tests.support.published import CONFIGS

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_SHAPE = CONFIGS["Qwen/Qwen3-0.6B"]
HOST = torch.device("cpu")
SIDES = {"shared": sides.offbeat, "not shared": sides.offbeat, "transformers": sides.transformers}


def measure(names: list[str], work: Work, rounds: int) -> dict[str, Figures]:
    """Time the named sides in alternation, for which they must all be in memory at once."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        unshared = [name for name in names if name != "shared"]

        def call(name: str, *args: Any) -> Any:
            return pools[name].submit(call_side, *args).result()

        for name in names:
            call(name, Side, SIDES[name], work, name == "shared")
        for _ in range(rounds):
            for index, microbatch in enumerate(work.microbatches()):
                if "shared" in names and index % 3 == 0:  # it makes a whole update at a time
                    call("shared", Side.add_gradient, work.sequences)
                    call("shared", Side.step)
                for name in unshared:
                    call(name, Side.add_gradient, microbatch)
            for name in unshared:
                call(name, Side.step)
        peak = max(call(name, Side.peak) for name in names)
        return {name: call(name, Side.figures, peak) for name in names}


def compare(work: Work, rounds: int, apart: bool) -> None:
    results = []
    for names in [[name] for name in SIDES] if apart else [[*SIDES]]:
        for name, figures in measure(names, work, rounds).items():
            print(sides.describe(name, figures), flush=True)
            results.append(figures)
    shared, plain, theirs = results
    print(f"Sharing makes the passes {plain.passes_s / shared.passes_s:.2f} times as fast.")
    print(f"Without it, offbeat runs at {theirs.update_s / plain.update_s:.2f} times transformers.")


def main() -> None:
    device = sides.prepare_environment()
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

    with tempfile.TemporaryDirectory() as scratch:
        try:
            config = sides.train_config(args.overrides, device)
            files = model_files.SMALL_FILES + model_files.WEIGHT_FILES
            folder = args.model and model_files.fetch(args.model, files)
            folder = folder or sides.save_random_model(Path(scratch), GPU_SHAPE, HOST)
            sequences = sides.random_groups(*sizes, read_architecture(folder).vocab_size)
        except ConfigError as error:
            parser.error(str(error))
        compare(Work(folder, config, sequences, device), args.rounds, args.apart)


if __name__ == "__main__":
    main()
