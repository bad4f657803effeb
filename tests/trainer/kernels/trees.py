"""Packs to attend over."""

import numpy as np

from offbeat.trainer.packing import Packer
from tests.trainer.test_packing import random_sequences, sequence


def random_pack(rng):
    (pack,) = Packer(random_sequences(rng), share=rng.random() < 0.9).packs(10**6)
    return pack


def group(prompt_tokens, answers):
    prompt = [0] * prompt_tokens
    (pack,) = Packer([sequence(prompt + a, prompt_tokens) for a in answers], True).packs(10**6)
    return pack


def visible(pack):
    """[rows, rows]: whether the second is the first or one of its ancestors."""
    mask = np.zeros((len(pack.tokens),) * 2, bool)
    for path in pack.paths:
        mask[np.ix_(path, path)] |= np.tri(len(path), dtype=bool)
    return mask
