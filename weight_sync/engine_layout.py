"""How an engine holds its parameters, which decides their checksums."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

_CPU_MLP_MULTIPLE = 32


class EngineLayout(Struct, frozen=True):
    tp: int
    mlp_multiple: int = 1  # the MLP's width is padded with zeros to a multiple of this

    @classmethod
    def of(cls, server_info: Mapping[str, Any]) -> "EngineLayout":
        tp = server_info["tp_size"]
        pads = server_info["device"] == "cpu" and not server_info.get("embedded")
        return cls(tp, _CPU_MLP_MULTIPLE * tp if pads else 1)
