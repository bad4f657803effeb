"""Checks the experts that an engine chose for each token, which the learner then replays."""

import numpy as np
from msgspec import Struct

from offbeat.rollout.records import NOT_ROUTED


class Routing(Struct, frozen=True):
    """The shape of a mixture-of-experts model's routing choices."""

    layers: int
    per_token: int
    count: int  # of the experts in a layer
    routed_layers: tuple[int, ...]  # the others are dense

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layers * self.per_token

    def checked(self, values: np.ndarray, tokens: int) -> np.ndarray:
        """The "experts" array of a sequence, from the choices of all its tokens but the last.

        Raises ValueError unless each is a set of this model's experts.
        """
        shape = (tokens - 1, self.layers, self.per_token)
        if values.size != np.prod(shape):
            raise ValueError(f"{values.size} expert choices don't make the shape {list(shape)}")
        routed = list(self.routed_layers)
        chosen = values.reshape(shape)[:, routed]
        if chosen.size and (chosen.min() < 0 or chosen.max() >= self.count):
            raise ValueError(f"an expert is outside the model's {self.count}")
        # A kernel that routes by itself leaves SGLang's record at zero.
        if not np.diff(np.sort(chosen)).all():
            raise ValueError("a token has the same expert twice")
        experts = np.full((tokens, *shape[1:]), NOT_ROUTED, np.int16)
        experts[:-1, routed] = chosen
        return experts
