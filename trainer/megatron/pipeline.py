"""Pass microbatches of different lengths between pipeline stages without sending their shapes."""

from collections.abc import Sequence
from typing import Any

from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig


class KnownShapes(P2PCommunicator):
    """Megatron's communicator for one schedule, in which every stage knows each microbatch's rows.

    Megatron would send each shape ahead of its tensor, and make the host wait for the GPU to read
    it. A stage receives activations in the order of the microbatches, and gradients too.
    """

    def __init__(self, config: TransformerConfig, rows: Sequence[int]) -> None:
        super().__init__(parallel_state.get_pipeline_model_parallel_group(), config)
        shapes = [[(count, 1, config.hidden_size)] for count in rows]
        self._activations, self._gradients = iter(shapes), iter(shapes)

    def recv_forward(self, _: Any, is_first_stage: bool) -> Any:
        return super().recv_forward(next(self._activations), is_first_stage)

    def send_backward_recv_forward(self, grads: Any, _: Any, is_first_stage: bool) -> Any:
        return super().send_backward_recv_forward(grads, next(self._activations), is_first_stage)

    def recv_backward(self, _: Any, is_last_stage: bool) -> Any:
        return super().recv_backward(next(self._gradients), is_last_stage)

    def send_forward_recv_backward(self, outputs: Any, _: Any, is_last_stage: bool) -> Any:
        return super().send_forward_recv_backward(outputs, next(self._gradients), is_last_stage)
