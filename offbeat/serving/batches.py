"""Checks and decodes the protobuf request of `forward_backward`, and encodes its result."""

import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as proto

from offbeat.serving.base_model import BaseModel
from offbeat.serving.errors import Refused
from offbeat.trainer.megatron.tenants.records import SIGNATURES, Datum, LossChoice, Scored

MAX_DATA = 8192
MAX_TARGETS = 1 << 23  # in a request: its positions, times the most targets that any of them has
_TARGETS = "target_tokens"
_DTYPES = {proto.DTYPE_FLOAT32: "<f4", proto.DTYPE_INT64: "<i8", proto.DTYPE_INT32: "<i4"}


def parse(body: bytes) -> proto.ForwardBackwardRequest:
    try:
        return proto.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise Refused("The body is no ForwardBackwardRequest in protobuf.") from None


def read_loss(request: proto.ForwardBackwardRequest) -> LossChoice:
    name = request.loss_fn
    if name not in SIGNATURES:
        raise Refused(f"loss_fn={name!r:.100} is not served. Use one of {', '.join(SIGNATURES)}.")
    if request.head_losses:
        raise Refused("head_losses are not served.")
    defaults = SIGNATURES[name].defaults
    given = dict(request.loss_fn_config) | {
        key: value.number if value.HasField("number") else math.nan
        for key, value in request.loss_fn_config_v2.items()
    }
    for key in given.keys() - defaults.keys():
        known = " and ".join(defaults) or "nothing"
        raise Refused(f"{name} has no {key!r:.100} in its loss_fn_config. It takes {known}.")
    settings = {}
    for key, value in (defaults | given).items():
        if value is None or math.isnan(value):
            raise Refused(f"{name} needs a number as {key} in its loss_fn_config.")
        settings[key] = value
    if settings.get("clip_low_threshold", 0) > settings.get("clip_high_threshold", 0):
        raise Refused("clip_low_threshold is above clip_high_threshold. Both bound the ratio.")
    return LossChoice(name, settings)


def read_data(request: proto.ForwardBackwardRequest, model: BaseModel) -> list[Datum]:
    if not 0 < len(request.data) <= MAX_DATA:
        raise Refused(f"The request has {len(request.data)} datums. It may have 1 to {MAX_DATA}.")
    data, positions, width = [], 0, 1
    for index, given in enumerate(request.data):
        try:
            data.append(datum := _datum(given, SIGNATURES[request.loss_fn].inputs, model))
        except Refused as error:
            raise Refused(f"Datum {index}: {error}") from None
        positions, width = positions + len(datum.tokens), max(width, datum.targets.shape[1])
        if positions * width > MAX_TARGETS:
            raise Refused(f"The request has over {MAX_TARGETS:,} targets. Send fewer datums.")
    return data


def write_result(request: proto.ForwardBackwardRequest, scored: Scored) -> bytes:
    result = proto.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", metrics={"loss:sum": scored.loss}
    )
    for datum, logprobs in zip(request.data, scored.logprobs, strict=True):
        tensor = proto.BatchedTensor(
            data=logprobs.astype("<f4").tobytes(),
            offsets=np.array([0, 4 * logprobs.size], "<i8").tobytes(),
            dtype=proto.DTYPE_FLOAT32,
            trailing_shape=datum.loss_fn_inputs[_TARGETS].shape[1:],
        )
        result.loss_fn_outputs.add(fields={"logprobs": tensor}, num_datums=1)
    return result.SerializeToString()


def _datum(given: proto.Datum, needed: tuple[str, ...], model: BaseModel) -> Datum:
    if given.head_loss_fn_inputs or not all(c.HasField("encoded_text") for c in given.model_input):
        raise Refused("Only text is served: no images, audio or further heads.")
    text = b"".join(chunk.encoded_text.tokens for chunk in given.model_input)
    model.check_input(tokens := _array(text, "<i4", "model_input"), "model_input")
    names = [_TARGETS, *needed]
    if set(given.loss_fn_inputs) != set(names):
        raise Refused(f"loss_fn_inputs must be {names}, not {sorted(given.loss_fn_inputs)!s:.300}.")
    inputs = {name: _table(given.loss_fn_inputs[name], name, len(tokens)) for name in names}
    targets = inputs.pop(_TARGETS)
    if targets.dtype.kind != "i":
        raise Refused(f"{_TARGETS} must be int64.")
    model.check_ids(targets, _TARGETS)
    for name, values in inputs.items():
        if values.shape != targets.shape:
            raise Refused(f"{name} has the shape {values.shape}, and {_TARGETS} {targets.shape}.")
        if not np.isfinite(values).all():
            raise Refused(f"{name} holds a value that is not finite.")
    return Datum(tokens, targets.astype(np.int32), {k: v.astype("<f4") for k, v in inputs.items()})


def _table(tensor: proto.Tensor, name: str, rows: int) -> np.ndarray:
    """Decode a dense or sparse tensor into an array with one row for each token."""
    if tensor.dtype not in _DTYPES:
        raise Refused(f"{name} must be float32 or int64.")
    is_sparse = tensor.HasField("sparse_csr")
    raw = tensor.sparse_csr.values if is_sparse else tensor.dense
    values = _array(raw, _DTYPES[tensor.dtype], name)
    shape = list(tensor.shape) or [len(values)]
    if len(shape) > 2 or shape[0] != rows:
        raise Refused(f"{name} has the shape {shape!s:.100}, and model_input has {rows} tokens.")
    if not 0 < (size := math.prod(shape)) <= MAX_TARGETS:
        raise Refused(f"{name} has {size:,} values. It may have 1 to {MAX_TARGETS:,}.")
    if is_sparse:
        return _dense(tensor.sparse_csr, values, (rows, size // rows), name)
    if len(values) != size:
        raise Refused(f"{name} has {len(values)} values for the shape {shape}.")
    return values.reshape(rows, -1)


def _dense(csr: Any, values: np.ndarray, shape: tuple[int, int], name: str) -> np.ndarray:
    edges, columns = (_array(raw, "<i8", name) for raw in (csr.crow_indices, csr.col_indices))
    is_sound = (
        len(edges) == shape[0] + 1
        and edges[0] == 0
        and edges[-1] == len(columns) == len(values)
        and (edges[1:] >= edges[:-1]).all()
        and ((columns >= 0) & (columns < shape[1])).all()
    )
    if not is_sound:
        raise Refused(f"The sparse indices of {name} don't fit its shape and its values.")
    table = np.zeros(shape, values.dtype)
    table[np.repeat(np.arange(shape[0]), np.diff(edges)), columns] = values
    return table


def _array(raw: bytes, dtype: str, name: str) -> np.ndarray:
    if len(raw) % np.dtype(dtype).itemsize:
        raise Refused(f"The bytes of {name} end in the middle of a number.")
    return np.frombuffer(raw, dtype)
