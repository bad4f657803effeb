"""Build a recipe's ranks one after another on the meta device, and trace what a sync would move.

Usage: layout_worker.py FOLDER "RECIPE [OVERRIDE...]"...
It writes each job's planned and tracked memory to FOLDER/memory.json, and for a recipe without
overrides, its trace to FOLDER/RECIPE.json.
torch's fake process group stands in for the other ranks. All else is the learner's own code.
With ALL_RANKS=1 it builds every rank and tracks every stage, which takes minutes.
"""

import json
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from offbeat.configs.compose import compose, with_settings
from offbeat.launch.placement.memory import training_room
from offbeat.trainer.megatron import cpu
from offbeat.trainer.megatron.rank_setup import RankSetup
from offbeat.trainer.megatron.weights.mapping import Binding
from offbeat.trainer.megatron.world import split_world
from offbeat.trainer.memory.estimate import LearnerMemory
from offbeat.trainer.memory.recompute import choose_recompute
from tests.support.peak_memory import tracked_peaks
from tests.support.published import PROMPT_TOKENS, RECIPES, architecture


def address(tensor):
    """A layer's experts share one storage."""
    return tensor.untyped_storage(), tensor.storage_offset()


def trace(config, model, rank, size):
    """The tensors that this rank sends to its stage's first, and those that it gives the sync."""
    from offbeat.trainer.megatron.build import build_chunks
    from offbeat.trainer.megatron.weights.transfer import StageWeights

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    split_world(config.parallel, seed=0, timeout_s=60)
    with torch.device("meta") as meta, mock.patch.object(torch.Tensor, "cuda", lambda x: x):
        setup = RankSetup(model, config.train, config.parallel, torch.bfloat16, meta, config.lora)
        chunks = build_chunks(setup)
    weights = StageWeights(chunks, model, config.lora)
    names = {address(tensor): binding.hf_names for tensor, binding in weights.trained}
    sent, given, sources = [], [], {}

    def move(operations):
        for operation in operations:
            storage = operation.tensor.untyped_storage()
            if operation.op is dist.isend:
                sent.extend(names[address(operation.tensor)])
            else:
                sources.setdefault(storage, []).append(operation.peer)
        return []

    def join(binding, shards, model, real=Binding.join):
        senders = sources.pop(shards.untyped_storage(), [])
        given.extend((name, [*part.shape], senders) for name, part in real(binding, shards, model))
        return ()

    with (
        mock.patch.multiple(dist, batch_isend_irecv=move, all_reduce=mock.DEFAULT),
        mock.patch.object(Binding, "join", join),
    ):
        assert not [*weights.gather(512 << 20)]
    assert not given or [(n, shape) for n, shape, _ in given] == [*weights.shapes().items()]
    dist.destroy_process_group()
    return {"sent": sent, "given": given}


def memory_by_stage(config, model, gpu_gb):
    """With the recompute that a launch would choose. Of the first, last and fullest stages."""
    longest, stages = PROMPT_TOKENS + config.rollout.max_new_tokens, range(config.parallel.pp)
    memory = LearnerMemory(config, model, config.parallel.dp or 1, longest, weight_bytes=2)
    shares_gpu = config.engine.kind == "embedded"
    recompute = choose_recompute(memory, training_room(config, model, shares_gpu, 2, gpu_gb * 1e9))
    config = with_settings(config, {"train.recompute": recompute})
    planned = memory.peaks(recompute)
    if not os.getenv("ALL_RANKS"):
        stages = {0, stages[-1], planned.index(max(planned))}
    return {
        stage: tracked_peaks(config, model, longest, stage) | {"planned": planned[stage]}
        for stage in stages
    }


def main(folder, *jobs):
    warnings.filterwarnings("ignore", module=r"megatron\.")
    cpu.install()
    gpu_gb, memory = {recipe: gigabytes for recipe, _, _, gigabytes, _ in RECIPES}, {}
    for job in jobs:
        recipe, *overrides = job.split()
        config = compose([f"recipe={recipe}", *overrides])
        model, p = architecture(config.model.path, Path(folder)), config.parallel
        memory[job] = memory_by_stage(config, model, gpu_gb[recipe])
        if overrides:
            continue
        stage_size = p.tp * p.cp * (p.dp or 1)
        # Of the ranks that hold one copy of a stage's weights, the first and the last.
        places = range(stage_size) if os.getenv("ALL_RANKS") else {0, max(p.tp, p.ep) - 1}
        ranks = [stage * stage_size + place for stage in range(p.pp) for place in places]
        traces = {rank: trace(config, model, rank, stage_size * p.pp) for rank in ranks}
        (Path(folder) / f"{recipe}.json").write_text(json.dumps(traces))
    (Path(folder) / "memory.json").write_text(json.dumps(memory))


if __name__ == "__main__":
    main(*sys.argv[1:])
