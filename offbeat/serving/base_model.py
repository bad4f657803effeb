"""The base model that `offbeat serve` trains LoRA adapters on."""

import secrets
import sys
from dataclasses import dataclass

import numpy as np
from tinker import types

from offbeat.configs.sections.lora import ATTENTION, MLP, LoraConfig
from offbeat.launch.job import Job
from offbeat.launch.placement.engine_limits import context_limit
from offbeat.serving.errors import Refused
from offbeat.trainer.megatron.tenants.records import HEAD, AdapterSpec
from offbeat.trainer.model.adapters import adapter_config, adapter_targets

_CACHE_MARGIN = 8  # SGLang takes no request that would all but fill its cache


@dataclass(frozen=True)
class BaseModel:
    """The served model's name and limits, with the checks of tokens and adapters against them."""

    job: Job
    cache_tokens: int = sys.maxsize  # of the engine with the fewest, once they have started

    @property
    def name(self) -> str:
        return self.job.config.serve.model_name or self.job.config.model.path or ""

    @property
    def context(self) -> int:
        config, model = self.job.config, self.job.architecture
        ignored_windows = filter(None, model.windows) if config.engine.kind == "sglang" else []
        return min([context_limit(config, model), *ignored_windows])

    @property
    def sampling_context(self) -> int:
        return min(self.context, self.cache_tokens - _CACHE_MARGIN)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refused(f"This server has the base model {self.name}, and not {name!r:.200}.")

    def check_ids(self, ids: np.ndarray, where: str) -> None:
        size = self.job.architecture.vocab_size
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise Refused(f"{where} holds the id {outside[0]}. The ids are 0 to {size - 1}.")

    def check_input(self, tokens: np.ndarray, where: str) -> None:
        if not 0 < len(tokens) <= self.context:
            raise Refused(f"{where} has {len(tokens)} tokens. It may have 1 to {self.context}.")
        self.check_ids(tokens, where)

    def new_adapter(self, asked: types.LoraConfig | None) -> AdapterSpec:
        if asked is None:
            raise Refused("Only LoRA is served. Give a lora_config.")
        projections = [*ATTENTION * asked.train_attn, *MLP * asked.train_mlp]
        if not (projections or asked.train_unembed):
            raise Refused("Set at least one of train_attn, train_mlp and train_unembed.")
        seed = secrets.randbits(63) if asked.seed is None else asked.seed % 2**63
        alpha = self.job.config.lora.alpha
        spec = AdapterSpec(asked.rank, alpha, seed, projections, asked.train_unembed)
        self.check_adapter(spec)
        return spec

    def check_adapter(self, spec: AdapterSpec) -> None:
        """Refuse an adapter that the server can't hold, such as one saved under other settings."""
        most = self.job.config.serve.max_rank
        if not 0 < spec.rank <= most:
            raise Refused(f"The rank is {spec.rank}. It may be 1 to serve.max_rank={most}.")
        offered = adapter_targets(self.job.architecture, self.job.config.lora)
        for lacking in (name for name in spec.projections if name not in offered):
            option = "train_mlp" if lacking in MLP else "train_attn"
            raise Refused(f"This server adapts only {', '.join(offered)}. Pass {option}=False.")

    def peft_config(self, spec: AdapterSpec) -> dict[str, object]:
        config = adapter_config(self.job.architecture, LoraConfig(spec.rank, spec.alpha), self.name)
        return config | {"target_modules": [*spec.projections, *[HEAD] * spec.has_head]}
