"""Measure the learner's peak memory at several sequence lengths.

Usage: python -m benchmarks.memory
Each figure is from a process of its own, which makes one update on two answers to one prompt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

VOCAB_SIZE = 151_936
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
}
# Arguments of tests.support.tiny.make_model. Each takes another path through attention.
MODELS = {
    "full": {"family": "qwen3"},
    "window": {"family": "mistral", "sliding_window": 1024},
    "latent": {"family": "deepseek_v3"},
}


def peak_bytes(folder: Path, length: int) -> int:
    """Return the memory that an update adds at its peak, in a learner that has warmed up."""
    import numpy as np
    import torch

    from offbeat.configs.sections.parallel import ParallelConfig
    from offbeat.configs.sections.train import TrainConfig
    from offbeat.rollout.records import Sequence
    from offbeat.trainer.megatron.world import join_world, split_world
    from offbeat.trainer.model.architecture import read_architecture
    from tests.support import direct

    device = torch.device("cpu")
    join_world(torch.distributed.HashStore(), 0, 1, device, 600)
    split_world(ParallelConfig(), seed=0, timeout_s=600)
    from offbeat.trainer.megatron.learner import Learner

    train = TrainConfig(microbatch_tokens=2 * length)
    learner = Learner(folder, read_architecture(folder), train, torch.float32, device)
    rng = np.random.default_rng(0)

    def update(tokens: int) -> None:
        prompt, sequences = rng.integers(VOCAB_SIZE, size=tokens // 4), []
        for _ in range(2):  # the second follows shared ancestors, which takes a mask on a CPU
            ids = np.append(prompt, rng.integers(VOCAB_SIZE, size=tokens - len(prompt)))
            arrays = {
                "loss_mask": np.arange(tokens) >= len(prompt),
                "logprobs": np.full(tokens, -12, np.float32),
                "advantages": np.ones(tokens, np.float32),
            }
            sequences.append(Sequence(ids.astype(np.int32), arrays))
        step = direct.update_of(learner)
        step.accumulate([direct.minibatch(sequences)])
        step.finish(1e-6)

    update(16)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    update(length)
    return _status("VmHWM") - before


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure(folder: Path, length: int) -> int:
    # Freed tensors must go back to the system, so that the peak counts only live tensors.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_WAIT_POLICY": "PASSIVE"}
    env |= {"THP_MEM_ALLOC_ENABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [
        sys.executable,
        "-m",
        "benchmarks.memory",
        "--one",
        str(folder),
        "--lengths",
        str(length),
    ]
    return int(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2000, 10000, 20000])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--one", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(peak_bytes(args.one, *args.lengths))
        return
    from tests.support.tiny import make_model

    for name in args.models:
        settings = SHAPE | MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            make_model(Path(folder), **settings, max_position_embeddings=max(args.lengths))
            peaks = {n: round(measure(Path(folder), n) / 1e6) for n in args.lengths}
        print(json.dumps({"model": name, "MB by tokens": peaks}), flush=True)


if __name__ == "__main__":
    main()
