"""Tinker's losses and updates with transformers and peft, one datum at a time."""

import numpy as np
import pytest
import tinker
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

from tests.support.tiny import VOCAB_SIZE, load_reference

# At a rate of 0.01, ten steps blow rounding errors up to the tolerance, on some processors.
ADAM = tinker.AdamParams(learning_rate=0.003, eps=1e-3, weight_decay=0.1, grad_clip_norm=20)
CASES = [
    ("cross_entropy", {}),
    ("importance_sampling", {}),
    ("ppo", {}),
    ("ppo", {"clip_low_threshold": 0.5, "clip_high_threshold": 1.1}),
    ("cispo", {}),
    ("cispo", {"clip_low_threshold": 0.9, "clip_high_threshold": 1.3}),
    ("dro", {"beta": 0.3}),
    ("gspo", {}),
    ("gspo", {"clip_low_threshold": 0.6, "clip_high_threshold": 1.6}),
]


def datum(tokens, **inputs):
    tensors = {name: tinker.TensorData.from_numpy(np.asarray(v)) for name, v in inputs.items()}
    return tinker.Datum(tinker.ModelInput.from_ints([*map(int, tokens)]), tensors)


def make_data(loss, seed, width=None):
    """Of uneven lengths, with a shared start. A target need not be the next token."""
    rng, data = np.random.default_rng(seed), []
    start = rng.integers(VOCAB_SIZE, size=6)
    for length in (1, 9, 9, 14, 23):
        tokens = np.concatenate([start, rng.integers(VOCAB_SIZE, size=length)])[:length]
        shape = (length, width) if width else (length,)
        inputs = {"weights": rng.normal(size=shape)}
        if loss != "cross_entropy":
            inputs = {"logprobs": rng.normal(-4.8, 0.5, shape), "advantages": inputs["weights"]}
        if loss == "gspo":
            inputs["sequence_ratio_mask"] = np.arange(length) >= length // 3
        inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
        data.append(datum(tokens, target_tokens=rng.integers(VOCAB_SIZE, size=shape), **inputs))
    return data


def loss_of(name, settings, p, given):
    if name == "cross_entropy":
        return -(given["weights"] * p).sum()
    q, a = given["logprobs"], given["advantages"]
    low, high = {"cispo": (0, 4), "gspo": (1 - 3e-4, 1 + 4e-4)}.get(name, (0.8, 1.2))
    low, high = settings.get("clip_low_threshold", low), settings.get("clip_high_threshold", high)
    r = torch.exp(p - q)
    if name == "gspo":
        mean = (p - q)[given["sequence_ratio_mask"] > 0].mean()
        r = torch.exp(mean.detach() + p - p.detach())
    if name == "dro":
        return (-p * a + settings["beta"] / 2 * (p - q) ** 2).sum()
    if name == "cispo":
        return -(r.clamp(low, high).detach() * p * a).sum()
    if name == "importance_sampling":
        return -(r * a).sum()
    return -torch.minimum(r * a, r.clamp(low, high) * a).sum()


class Reference:
    def __init__(self, base, adapter):
        self.model = PeftModel.from_pretrained(load_reference(base), adapter, is_trainable=True)
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        betas = ADAM.beta1, ADAM.beta2
        self._optimizer = torch.optim.AdamW(
            self._trained, ADAM.learning_rate, betas, ADAM.eps, ADAM.weight_decay
        )

    def logprobs(self, data):
        for one in data:
            targets = one.loss_fn_inputs["target_tokens"].to_torch()
            rows = self.model(torch.tensor([one.model_input.to_ints()])).logits[0].log_softmax(-1)
            yield rows.gather(1, targets.reshape(len(rows), -1)).reshape(targets.shape)

    def check(self, result, data, name, settings):
        """Adds the gradient."""
        total = 0
        for one, p, output in zip(data, self.logprobs(data), result.loss_fn_outputs, strict=True):
            torch.testing.assert_close(output["logprobs"].to_torch(), p, atol=1e-4, rtol=0)
            given = {key: value.to_torch() for key, value in one.loss_fn_inputs.items()}
            total = total + loss_of(name, settings, p, given)
        assert result.metrics["loss:sum"] == pytest.approx(total.item(), rel=1e-4, abs=1e-3)
        total.backward()

    def step(self):
        norm = torch.nn.utils.clip_grad_norm_(self._trained, ADAM.grad_clip_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def weights(self):
        return get_peft_model_state_dict(self.model, save_embedding_layers=False)


def weights_in(folder):
    return load_file(folder / "adapter_model.safetensors")


def relative_error(ours, theirs, start):
    """The largest of any tensor, against how far training moved it."""
    assert ours.keys() == theirs.keys()
    return max(((ours[k] - theirs[k]).norm() / (theirs[k] - start[k]).norm()).item() for k in ours)


def check_training(server, base, folder, **parts):
    """A step for each loss, with two batches each. Gives the client and its reference."""
    trainer = server.trainer(**parts)
    reference = Reference(base, server.export(trainer, folder / "start"))
    for seed, (name, settings) in enumerate(CASES):
        batches = [make_data(name, seed), make_data("cross_entropy", seed + 50, width=3)]
        trainer.forward(batches[0], name, settings)  # which must add no gradient
        results = [trainer.forward_backward(batches[0], name, settings)]
        results += [trainer.forward_backward(batches[1], "cross_entropy")]
        step = trainer.optim_step(ADAM)
        reference.check(results[0].result(), batches[0], name, settings)
        reference.check(results[1].result(), batches[1], "cross_entropy", {})
        assert step.result().metrics["grad_norm"] == pytest.approx(reference.step(), rel=1e-3)

    def squares(data, logprobs):
        return sum(p.square().mean() for p in logprobs), {}

    data = make_data("cross_entropy", 99)
    result = trainer.forward_backward_custom(data, squares).result()
    (expected := squares(data, reference.logprobs(data))[0]).backward()
    assert result.metrics["loss:sum"] == pytest.approx(expected.item(), rel=1e-4)
    trainer.optim_step(ADAM), reference.step()
    ours = weights_in(server.export(trainer, folder / "end"))
    error = relative_error(ours, reference.weights(), weights_in(folder / "start"))
    print(f"Largest relative error of a tensor's change: {error:.1e}")
    assert error < 1e-3
    return trainer, reference


def check_sampling(sampler, model):
    """Its log-probs are those of `model`."""
    prompt, params = [5, 9, 33, 20, 71], tinker.SamplingParams(max_tokens=6, stop=[])
    response = sampler.sample(tinker.ModelInput.from_ints(prompt), 2, params, True, 3).result()
    for sequence in response.sequences:
        assert (len(sequence.tokens), sequence.stop_reason) == (6, "length")
        ids = torch.tensor([prompt + sequence.tokens])
        rows = model(ids).logits[0, :-1].log_softmax(-1)
        expected = rows.gather(1, ids[0, 1:, None])[:, 0].tolist()
        assert [*response.prompt_logprobs[1:], *sequence.logprobs] == pytest.approx(
            expected, abs=2e-4
        )
    assert response.prompt_logprobs[0] is response.topk_prompt_logprobs[0] is None
    top = [[token for token, _ in row] for row in response.topk_prompt_logprobs[1:]]
    assert top == rows[: len(prompt) - 1].topk(3).indices.tolist()
