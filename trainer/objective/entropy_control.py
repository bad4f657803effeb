"""Adapt the entropy bonus's coefficient to the entropy that each step measures."""

from msgspec import Struct

from offbeat.configs.sections.method import EntropyConfig

_TARGET_DELTA = 0.005
_RANGE_GAIN, _RANGE_WAIT, _RANGE_BOUNDS = 0.001, 29, (1e-5, 3e-3)


class EntropyControl(Struct, frozen=True):
    """The coefficient, and whether the next step applies it. Checkpoints store this state."""

    coef: float
    is_on: bool

    @classmethod
    def start(cls, config: EntropyConfig) -> "EntropyControl":
        return cls(config.coef, config.control != "target")

    @property
    def applied(self) -> float:
        return self.coef * self.is_on

    def after_step(self, step: int, entropy: float, config: EntropyConfig) -> "EntropyControl":
        if config.control == "target":
            is_low = entropy <= config.target
            coef = self.coef + (_TARGET_DELTA if is_low else -_TARGET_DELTA)
            return EntropyControl(min(max(coef, 0.0), 1.0), is_low)
        if config.control == "range" and step > _RANGE_WAIT:
            excess = min(0, entropy - config.range[0]) + max(0, entropy - config.range[1])
            least, most = _RANGE_BOUNDS
            return EntropyControl(min(max(self.coef - _RANGE_GAIN * excess, least), most), True)
        return self
