"""Run by test_parity.py under torchrun: compare the learner with transformers at some layouts.

Usage: parity_worker.py MODELS_FOLDER OUT_FOLDER DEVICE TP,PP [TP,PP ...]
Each rank writes its errors as JSON. The reference shares no code with the learner.
"""

import functools
import itertools
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from msgspec.structs import replace

from offbeat.configs.schema import MethodConfig, TrainConfig
from offbeat.rollout.records import Sequence
from offbeat.trainer.model.architecture import read_architecture
from offbeat.trainer.objective.policy import policy_loss
from offbeat.trainer.update import update
from offbeat.trainer.world import join_world, split_world
from tests.tiny import VOCAB_SIZE, load_reference, reference_logprobs

TEMPERATURE = 0.7
SGD_LR = 1000.0  # large, so that the step gives the gradient to full precision
LOSS = functools.partial(policy_loss, method=MethodConfig())


def make_groups(reference):
    """An uneven batch: a common start, repeats, prefixes, gaps in the mask, stale samples."""
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(VOCAB_SIZE) for _ in range(count)]

    system, groups = ids(9), []
    for prompt_length, lengths in [
        (3, [1, 7, 20]),
        (140, [5, 150, *[70] * 7]),
        (11, [4, 9, 2, 30]),
        (1, [6]),
    ]:
        prompt = system + ids(prompt_length)
        answers = [ids(length) for length in lengths]
        answers += [answers[-1], answers[-1][:3], answers[-1][:2] + ids(4)]
        groups.append([])
        for answer in answers:
            tokens = np.array(prompt + answer, np.int32)
            mask = np.arange(len(tokens)) >= len(prompt)
            mask[len(prompt) + 10 : len(prompt) + 14] = False
            fresh = reference_logprobs(reference, tokens, TEMPERATURE).detach().numpy()
            stale = np.array([0, *(x + rng.gauss(0, 0.5) for x in fresh)], np.float32)
            advantages = np.full(len(tokens), rng.gauss(0, 1), np.float32)
            arrays = {"loss_mask": mask, "logprobs": stale, "advantages": advantages}
            groups[-1].append(Sequence(tokens, arrays))
    return groups


def reference_backward(model, sequences, old=None):
    """The default method, written out: a clipped ratio to the old policy, times a capped weight."""
    model.zero_grad()
    total = sum(sequence.arrays["loss_mask"].sum() for sequence in sequences)
    for index, sequence in enumerate(sequences):
        arrays = {name: torch.from_numpy(array[1:]) for name, array in sequence.arrays.items()}
        logprobs = reference_logprobs(model, sequence.tokens, TEMPERATURE)
        before = logprobs.detach() if old is None else old[index]
        ratio, advantage = (logprobs - before).exp(), arrays["advantages"]
        surrogate = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        weight = (before - arrays["logprobs"]).exp().clamp(max=2)
        ((weight * surrogate)[arrays["loss_mask"]].sum() / total).backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double().norm().item()


def relative(got, want):
    """The largest relative error of any one tensor. NaN counts as infinite."""
    errors = [((got[name] - want[name]).norm() / want[name].norm()) for name in got]
    return max((error.nan_to_num(torch.inf).item() for error in errors), default=0.0)


class Comparison:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.reference = load_reference(folder)
        self.start = {n: w.detach().clone() for n, w in self.reference.named_parameters()}
        self.groups = make_groups(self.reference)
        self.sequences = [sequence for group in self.groups for sequence in group]
        self.gradient = reference_backward(self.reference, self.sequences)

    def learner(self, dtype=torch.float32, checkpoint=None, **settings):
        from offbeat.trainer.learner import Learner

        architecture = read_architecture(self.folder)
        return Learner(
            self.folder, architecture, TrainConfig(**settings), dtype, self.device, checkpoint
        )

    def mine(self, groups):
        from megatron.core import parallel_state as state

        share = groups[state.get_data_parallel_rank() :: state.get_data_parallel_world_size()]
        return [Sequence(s.tokens, dict(s.arrays)) for group in share for s in group]

    def change(self, learner):
        return {name: self.start[name] - w.float().cpu() for name, w in learner.weights.gather()}

    def gradients(self):
        learner = self.learner(optimizer="sgd", max_grad_norm=0)
        loaded = self.change(learner)
        yield "round trip", max((d.abs().max().item() for d in loaded.values()), default=0.0)
        yield "names", list(loaded)
        for share, tokens, calls in itertools.product((True, False), (48, 4096), (1, 2)):
            learner.config = replace(learner.config, share_prefixes=share, microbatch_tokens=tokens)
            # In two calls, the first holds one group, so a second replica gets nothing.
            for groups in [self.groups] if calls == 1 else [self.groups[:1], self.groups[1:]]:
                learner.forward_backward(self.mine(groups), LOSS, TEMPERATURE)
            got_norm = learner.optim_step(SGD_LR)
            got = {name: change / SGD_LR for name, change in self.change(learner).items()}
            case = f"share={share} microbatch={tokens} calls={calls}"
            yield f"gradient {case}", relative(got, self.gradient)
            yield f"norm {case}", abs(got_norm / norm(self.gradient.values()) - 1)
            learner.weights.load(self.folder)

    def logprobs(self):
        from megatron.core import parallel_state

        sequences, worst = self.mine(self.groups), 0.0
        scores = self.learner().forward(sequences, TEMPERATURE)
        if parallel_state.is_pipeline_last_stage():
            for sequence, got in zip(sequences, scores, strict=True):
                want = reference_logprobs(self.reference, sequence.tokens, TEMPERATURE).detach()
                wanted = want.numpy() * sequence.arrays["loss_mask"][1:]
                worst = max(worst, float(np.nan_to_num(abs(got[1:] - wanted), nan=np.inf).max()))
        yield "logprobs", worst

    def adam_minibatches(self):
        """Two clipped AdamW updates on one batch, so the second has a ratio other than 1."""
        settings = {"betas": (0.5, 0.8), "weight_decay": 0.3}
        learner = self.learner(max_grad_norm=0.05, **settings)
        halves = [self.groups[:2], self.groups[2:]]
        stats = update(learner, [*map(self.mine, halves)], MethodConfig(), TEMPERATURE, 3e-3)

        model = load_reference(self.folder)
        flat = [[sequence for group in half for sequence in group] for half in halves]
        old = [[reference_logprobs(model, s.tokens, TEMPERATURE).detach() for s in h] for h in flat]
        matrices = [weight for weight in model.parameters() if weight.ndim == 2]
        vectors = [weight for weight in model.parameters() if weight.ndim == 1]
        parameters = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(parameters, lr=3e-3, **settings)
        for half, before, got_norm in zip(flat, old, stats.grad_norms, strict=True):
            reference_backward(model, half, before)
            want_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05).item()
            optimizer.step()
            error = abs(got_norm / want_norm - 1)
        want = {name: self.start[name] - w.detach() for name, w in model.named_parameters()}
        yield "adam norm", error
        yield "adam step", relative(self.change(learner), want)

    def skipped_steps(self):
        learner = self.learner(weight_decay=0.1)
        learner.optim_step(0.1)  # no tokens at all
        poisoned = self.mine(self.groups[:1])  # only the first replica sees the NaN
        for sequence in poisoned:
            sequence.arrays["advantages"] = sequence.arrays["advantages"] * np.nan
        learner.forward_backward(poisoned, LOSS, TEMPERATURE)
        skipped_norm = learner.optim_step(0.1)
        moved = any(change.any() for change in self.change(learner).values())
        learner.forward_backward(self.mine(self.groups), LOSS, TEMPERATURE)
        yield "skipped", bool(np.isnan(skipped_norm)) and not moved
        yield "norm after skipping", abs(learner.optim_step(0.1) / norm(self.gradient.values()) - 1)

    def bfloat16(self):
        learner = self.learner(torch.bfloat16, optimizer="sgd", max_grad_norm=0)
        learner.forward_backward(self.mine(self.groups), LOSS, TEMPERATURE)
        learner.optim_step(SGD_LR)
        got = {name: change / SGD_LR for name, change in self.change(learner).items()}
        error = norm([got[n] - self.gradient[n] for n in got]) if got else 0.0
        yield "bf16 gradient", error / norm(self.gradient.values())
        learner = self.learner(torch.bfloat16)
        learner.forward_backward(self.mine(self.groups), LOSS, TEMPERATURE)
        yield "bf16 adam norm", abs(learner.optim_step(1e-2) / norm(self.gradient.values()) - 1)


class Checkpoints:
    """Each layout saves after one update, and goes on from what the layout before it saved."""

    def __init__(self, comparison, folder):
        self.comparison, self.folder, self.saved = comparison, folder, {}

    def step(self, learner, groups):
        learner.forward_backward(self.comparison.mine(groups), LOSS, TEMPERATURE)
        learner.optim_step(3e-3)

    def check(self, layout, writers):
        from offbeat.trainer.saved_weights import saved_weights

        c = self.comparison
        for dtype in (torch.float32, torch.bfloat16):
            folder = self.folder / f"{c.folder.name}-{layout}-{dtype}"
            unbroken = c.learner(dtype, betas=(0.5, 0.8))
            self.step(unbroken, c.groups[:2])
            weights = {name: w.cpu().clone() for name, w in unbroken.weights.gather()}
            snapshot = unbroken.state.snapshot(copy=True)
            self.step(unbroken, c.groups[2:])  # which must not reach the snapshot
            snapshot.write(folder, writers)
            dist.barrier()
            read = dict(saved_weights(folder, read_architecture(c.folder)))
            same = all(torch.equal(read[name].to(dtype), w) for name, w in weights.items())
            yield f"export {dtype}", same and set(read) == set(c.start)

            # Layouts differ by rounding, which in bfloat16 would hide a fault.
            sources = {"same": folder, "other": self.saved.get(dtype, folder)}
            for name in sources if dtype == torch.float32 else ["same"]:
                resumed = c.learner(dtype, sources[name], betas=(0.5, 0.8))
                self.step(resumed, c.groups[2:])
                yield f"resume {name} {dtype}", relative(c.change(resumed), c.change(unbroken))
            self.saved[dtype] = folder


def main(models, out, device_type, *layouts):
    store, rank, size = next(dist.rendezvous("env://"))
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    folders = sorted(Path(models).glob("*" if size <= 2 else "qwen*"))
    comparisons = [Comparison(folder, device) for folder in folders]
    join_world(store, rank, size, device, 120)
    from offbeat.trainer import learner

    learner._CHUNK_LOGITS[device_type] = 2000  # several chunks, even for a tiny vocabulary
    results, writers = {}, dist.new_group(backend="gloo")
    checkpoints = {c: Checkpoints(c, Path(out) / "checkpoints") for c in comparisons[-2:]}
    for layout in layouts:
        split_world(*map(int, layout.split(",")), seed=0, timeout_s=120)
        for c in comparisons:
            checks = (c.gradients, c.logprobs, c.adam_minibatches, c.skipped_steps, c.bfloat16)
            results[f"{layout}/{c.folder.name}"] = dict(pair for f in checks for pair in f())
            if c in checkpoints:
                results[f"{layout}/{c.folder.name}"].update(checkpoints[c].check(layout, writers))
    (Path(out) / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
