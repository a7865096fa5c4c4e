"""The messages of Search."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hotrows._common.dtypes import CODES, DTYPES
from hotrows._common.planning.search import SearchPlan, SearchResult
from hotrows._common.strings import Strings
from hotrows._wire.requests import Parts, encode_input
from hotrows.v1 import hotrows_pb2 as pb


def _fill(tensor: pb.Tensor, values: NDArray[Any] | Strings) -> None:
    tensor.shape.extend(values.shape)
    if isinstance(values, Strings):
        tensor.MergeFromString(values.fields)
    else:
        tensor.dtype, tensor.data = cast("pb.DType", CODES[values.dtype]), values.tobytes()


def encode_search(plan: SearchPlan) -> Parts:
    request = pb.SearchRequest(table=plan.table, k=plan.k, metric=cast("pb.Metric", plan.metric))
    request.stamp = plan.stamp
    _fill(request.exclude, plan.exclude)
    if plan.lengths is not None:
        _fill(request.exclude_lengths, plan.lengths)
    return [request.SerializeToString(), *encode_input(plan.queries)]


def _array(tensor: pb.Tensor) -> NDArray[Any]:
    if tensor.dtype == pb.DTYPE_STRING:
        flat = np.array(list(tensor.strings), object)
    else:
        flat = np.frombuffer(tensor.data, DTYPES[tensor.dtype]).copy()
    return flat.reshape(tuple(tensor.shape))


def decode_search(message: bytes) -> SearchResult:
    reply = pb.SearchReply.FromString(message)
    return SearchResult(
        _array(reply.keys), _array(reply.scores), _array(reply.counts), reply.version
    )
