"""An advantage and a loss of your own.

offbeat train recipe=quickstart train.minibatches=2 method.custom.params.power=2 \\
    method.custom.advantage=examples/my_method.py:by_rank \\
    method.custom.loss=examples/my_method.py:focal
"""


def by_rank(tokens):
    """An advantage for one group: the share of samples that each beats, less those that beat it."""
    rewards = tokens.samples.rewards
    return (rewards[:, None] - rewards).sign().mean(1)


def focal(tokens, power=1.0):
    """A loss over whole samples, in which tokens that are already likely count for less."""
    ratio = (tokens.logprobs - tokens.old).exp()
    doubt = (1 - tokens.old.exp()) ** power
    return -tokens.advantages * doubt * ratio.clamp(max=1.2), {"doubt": doubt}
