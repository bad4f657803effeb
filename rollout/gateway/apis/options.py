"""Checks each option of a request, so that none that would change a reply is silently ignored.

An API's request type lists the options that it applies. Of the rest, those that agents send by
habit get a warning, since refusing them would lock such agents out. Any other is refused.
"""

from typing import Any, TypeVar

import msgspec

from offbeat.rollout.data.chat_template import RESERVED_KWARGS
from offbeat.rollout.gateway.chat import Json, Refusal, warn_once

Request = TypeVar("Request", bound=msgspec.Struct)

# These concern billing, storage, caching or a provider's own tools.
_CHANGE_NO_REPLY = frozenset(
    """
    betas billing_policy cache_control client_metadata diagnostics inference_geo max_tool_calls
    metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier server_timeout_minutes service_tier speed storage_routing store
    stream_options user user_profile_id workspace_id
    """.split()  # noqa: SIM905
)
_RUN_SAMPLES = "the run's own settings apply, since the learner must know how tokens were sampled"
_WARNED = {
    "temperature": f"{_RUN_SAMPLES}. Set rollout.temperature",
    "top_p": f"{_RUN_SAMPLES}. Set rollout.top_p",
    "seed": "the episodes of a group must differ. Set train.seed",
    "verbosity": "open models have no such setting",
    "context_management": "it never shortens a history",
    "truncation": "it never shortens a history",
}
# The values with which an option asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "background": (False,),
    "best_of": (1,),
    "continue_final_message": (False,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logprobs": (False,),
    "min_p": (0,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "top_k": (-1, 0),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
_SAMPLING = ("top_k", "min_p", "logit_bias", "penalty")


def decode(raw: bytes, kind: type[Request]) -> Request:
    """Parses a request. Raises Refusal for an option that the gateway can't apply."""
    for name, encoded in msgspec.json.decode(raw, type=dict[str, msgspec.Raw]).items():
        if name in kind.__struct_fields__ or name in _CHANGE_NO_REPLY:
            continue
        if msgspec.json.decode(encoded) in (None, "", [], {}, *_NEUTRAL.get(name, ())):
            continue
        if name in _WARNED:
            warn_unapplied(name)
            continue
        reason = f": {_RUN_SAMPLES}" if name.endswith(_SAMPLING) else ""
        raise Refusal(f"The gateway can't apply the option {name!r:.60}{reason}. Leave it out.")
    return msgspec.json.decode(raw, type=kind)


def warn_unapplied(name: str) -> None:
    warn_once(name, _WARNED[name])


def template_kwargs(given: Json | None) -> Json:
    for name in RESERVED_KWARGS.intersection(given or ()):
        raise Refusal(f"chat_template_kwargs can't set {name}, which is no variable of a template.")
    return given or {}
