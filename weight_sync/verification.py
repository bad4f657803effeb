"""Compare the weights that an engine holds with the learner's checksums."""

import contextlib

from offbeat.launch.fleet.members import LiveEngine
from offbeat.rollout.engines.client import EngineError
from offbeat.weight_sync.rank_weights import Sent, Verify

_WEIGHT_ENDINGS = ("weight", "bias")  # SGLang's own buffers end otherwise


async def verify_weights(engine: LiveEngine, verify: Verify, sent: list[Sent]) -> None:
    place, ranks = verify.layouts.index(engine.layout), range(engine.layout.tp)
    wanted = {name: sums for part in sent for name, sums in part.digests[place].items()}
    if not wanted:
        return
    # The first sync asks for all that the engine holds, to find any that we never send.
    with engine.loading() if engine.syncs < 2 else contextlib.nullcontext():
        held = await engine.client.checksums(list(wanted) if engine.syncs else None)
    for name in sorted({*wanted, *(n for n in held[0] if n.endswith(_WEIGHT_ENDINGS))}):
        if [held.get(rank, {}).get(name) for rank in ranks] != wanted.get(name):
            raise EngineError(
                f"After a sync, {engine.handle.name} at {engine.client.endpoint.url} and the "
                f"learner differ in {name}. Does it serve the model of model.path?"
            )
