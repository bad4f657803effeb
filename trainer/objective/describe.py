"""The loss in use, in one line."""

from offbeat.configs.schema import MethodConfig


def describe(method: MethodConfig) -> str:
    clip, correction = method.surrogate.clip, method.correction
    weight = "no importance weight"
    if correction.weight != "none":
        cap = "" if correction.cap is None else f" capped at {correction.cap:g}"
        weight = f"{correction.weight} importance weight{cap}"
    return (
        f"{method.name}: {method.advantage.baseline} baseline, scale {method.advantage.scale}, "
        f"ratio to {method.ratio.anchor} clipped to [{1 - clip.low:g}, {1 + clip.high:g}], "
        f"{weight}, {method.aggregate}, no KL term"
    )
