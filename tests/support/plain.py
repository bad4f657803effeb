"""Train again on a run's episodes with transformers, one plain sequence at a time."""

import statistics

import torch

from tests.support.tiny import change, load_reference

LR = 0.1
SGD = ("train.optimizer=sgd", f"train.lr={LR}", "train.max_grad_norm=0", "train.steps=2")


def distributions(model, tokens):
    """The log-probs of the whole vocabulary, after each token but the last."""
    return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def picked(logprobs, tokens):
    return logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]


def mask_of(sequence):
    return torch.tensor(sequence["loss_mask"][1:]).bool()


def scores(model, sequence):
    """The log-probs of the tokens with loss."""
    return picked(distributions(model, sequence["tokens"]), sequence["tokens"])[mask_of(sequence)]


def weights(logprobs, sequence):
    """The default correction: a token's importance weight, capped at 2."""
    behaviour = torch.tensor(sequence["logprobs"][1:])[mask_of(sequence)]
    return (logprobs.detach() - behaviour).exp().clamp(max=2)


def advantage(episode, episodes):
    group = [e["reward"] for e in episodes if e["group_id"] == episode["group_id"]]
    return (episode["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)


def descend(loss, parameters, lr=LR):
    parameters = [*parameters]
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.data -= lr * grad


def assert_retrains(run, model_dir, loss):
    """Check that SGD on `loss(model, episodes)` gives the run's weights. Gives each step's loss."""
    model, values = load_reference(model_dir), []
    for line in run.metrics:
        values.append(loss(model, run.episodes(line["step"])))
        descend(values[-1], model.parameters())
    pairs = zip(model.parameters(), load_reference(model_dir).parameters(), strict=True)
    want = torch.cat([(after - before).flatten() for after, before in pairs]).detach()
    assert (change(run.dir / "model", model_dir) - want).norm() < 1e-4 * want.norm()
    return [value.item() for value in values]
