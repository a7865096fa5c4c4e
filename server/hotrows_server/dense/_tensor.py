"""This module defines `Tensor`, which records its ops for reverse-mode differentiation."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotrows import InvalidRequest
from hotrows._common.dtypes import dense_dtype
from hotrows_server.dense import _elementwise, _gradients, _layout, _operands, _take
from hotrows_server.dense._array import Array, array, select
from hotrows_server.dense._backends.kernel_args import MapOp, ReduceOp
from hotrows_server.dense._gradients import Rule
from hotrows_server.dense._layout import Axes, Shape
from hotrows_server.dense._operators import Operators
from hotrows_server.dense._saved import SavedArray


class _Edge:
    """An `_Edge` of the autograd graph holds one input of an op and the rule for its gradient."""

    def __init__(self, tensor: "Tensor", rule: Rule, available: dict[str, Any]) -> None:
        self.tensor, self._shape, self._rule = tensor, tensor.shape, rule
        names = rule.__code__.co_varnames[1 : rule.__code__.co_argcount]
        self._arguments = [available[name] for name in names]
        self._saved = [SavedArray(each) for each in self._arguments if isinstance(each, Array)]

    def check_unchanged(self) -> None:
        changed = [each.array.shape for each in self._saved if each.has_changed()]
        if changed or self.tensor.shape != self._shape:
            raise InvalidRequest(
                f"backward needs an array of shape {changed[0] if changed else self._shape} that "
                "has been changed in place since it was used",
                advice="change it after backward, or change a copy()",
            )

    def gradient(self, g: Array) -> Array:
        part = _gradients.unbroadcast(self._rule(g, *self._arguments), self._shape)
        return part._moved_to(self.tensor.data._backend)


class Tensor(Operators):
    """A `Tensor` is an array that tracks gradients. Operands of other types are constants.

    It has the ops of an `Array`. `backward` adds to the `grad` of each leaf, which is a tensor made
    by this constructor rather than by an op. `backward` raises an error if an array that it needs
    has been changed since the op that used it.
    """

    __slots__ = ("_data", "_sources", "grad", "requires_grad")
    __hash__ = object.__hash__

    def __init__(
        self,
        data: Any,
        dtype: DTypeLike | None = None,
        *,
        device: str | None = None,
        requires_grad: bool = True,
    ) -> None:
        shares = isinstance(data, Array) and dtype is None and device is None
        self._data: Array = data if shares else array(data, dtype, device=device)
        if requires_grad:
            _operands.require_floats("a Tensor that requires gradients", self.data)
        self.requires_grad = bool(requires_grad)
        self.grad: Array | None = None
        self._sources: list[_Edge] = []

    @property
    def data(self) -> Array:
        return self._data

    @data.setter
    def data(self, values: Any) -> None:
        values = values.data if isinstance(values, Tensor) else values
        self._data = _operands.operand(self._data, values)

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    @property
    def device(self) -> str:
        return self.data.device

    def numpy(self) -> NDArray[Any]:
        return self.data.numpy()

    def __repr__(self) -> str:
        return f"Tensor({self.data!r}, requires_grad={self.requires_grad})"

    def detach(self) -> "Tensor":
        """Return a tensor that shares this tensor's memory, but through which no gradient flows."""
        return Tensor(self.data, requires_grad=False)

    def _reverse_topological(self) -> Iterator["Tensor"]:
        """Yield each tensor after all that depend on it. Recursion would fail on a long chain."""
        users, pending = {id(self): 0}, [self]
        while pending:
            for source in (each.tensor for each in pending.pop()._sources):
                if id(source) not in users:
                    pending.append(source)
                users[id(source)] = users.get(id(source), 0) + 1
        pending = [self]
        while pending:
            yield (tensor := pending.pop())
            for source in (each.tensor for each in tensor._sources):
                users[id(source)] -= 1
                if not users[id(source)]:
                    pending.append(source)

    def backward(self, grad: Any = None) -> None:
        """Backpropagate a gradient. For a tensor with a single value, `grad` defaults to 1."""
        if not self.requires_grad:
            raise InvalidRequest("this tensor depends on none that requires gradients")
        if grad is None and self.size != 1:
            raise InvalidRequest(
                f"a tensor of shape {self.shape} needs a gradient, or a sum() first"
            )
        seed = _operands.operand(self.data, np.ones(self.shape) if grad is None else grad)
        if seed.shape != self.shape:
            raise InvalidRequest(f"the gradient must have shape {self.shape}, not {seed.shape}")
        tensors = list(self._reverse_topological())
        for tensor in tensors:  # Check first, so that an error leaves every gradient unchanged.
            for source in tensor._sources:
                source.check_unchanged()
        grads = {id(self): seed}
        for tensor in tensors:
            g = grads.pop(id(tensor))
            if not tensor._sources:
                tensor.grad = g.copy() if tensor.grad is None else tensor.grad + g
            for source in tensor._sources:
                key, part = id(source.tensor), source.gradient(g)
                grads[key] = grads[key] + part if key in grads else part

    def _unary(self, op: MapOp) -> "Tensor":
        x = self.data
        y = x._unary(op)
        return _op_result(y, (self, _gradients.UNARY[op]), x=x, y=y)

    def _binary(self, op: MapOp, other: Any, reflected: bool) -> Any:
        first, second = (other, self) if reflected else (self, other)
        a, b = _as_operands(first, second)
        y = _elementwise.binary(op, a, b) if isinstance(a, Array) else b._binary(op, a, True)
        if op not in _gradients.BINARY:
            return y  # A comparison has no gradient.
        a_grad, b_grad = _gradients.BINARY[op]
        return _op_result(y, (first, a_grad), (second, b_grad), a=a, b=b, y=y)

    def _reduce(self, op: ReduceOp, axis: Axes, keepdims: bool) -> "Tensor":
        x, axes = self.data, _layout.axes(axis, self.ndim)
        y = x._reduce(op, axes, True)
        kept = _op_result(y, (self, _gradients.REDUCTIONS[op]), x=x, y=y, shape=x.shape, axes=axes)
        if keepdims:
            return kept
        return kept.reshape([n for at, n in enumerate(y.shape) if at not in axes])

    def _in_place(self, other: Any) -> "Tensor":
        """Reject `+=` and the like on a leaf, which Python would rebind instead of updating."""
        if self.requires_grad and not self._sources:
            raise InvalidRequest(
                "a tensor that gathers gradients cannot be changed in place; take a step with "
                "`w.data -= ...`, or make a new tensor with `x = x + ...`"
            )
        return NotImplemented  # type: ignore[no-any-return]

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = _in_place

    def __matmul__(self, other: Any) -> "Tensor":
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return _matmul(other, self)

    def reshape(self, *shape: Any) -> "Tensor":
        return _op_result(self.data.reshape(*shape), (self, lambda g: g.reshape(self.shape)))

    def permute(self, *axes: Any) -> "Tensor":
        back = np.argsort(_layout.axes(_layout.unpacked("axes", axes), self.ndim))
        return _op_result(self.data.permute(*axes), (self, lambda g: g.permute(back)))

    def broadcast_to(self, *shape: Any) -> "Tensor":
        return _op_result(self.data.broadcast_to(*shape), (self, lambda g: g))

    def compact(self) -> "Tensor":
        return _op_result(self.data.compact(), (self, lambda g: g))

    def astype(self, dtype: DTypeLike) -> "Tensor":
        y = self.data.astype(dense_dtype(dtype))
        return _op_result(y, (self, lambda g: g.astype(self.dtype)))

    def to(self, device: str) -> "Tensor":
        return _op_result(self.data.to(device), (self, lambda g: g))

    def __getitem__(self, key: Any) -> "Tensor":
        if _take.is_index_array(key):
            return self.take(key, axis=0)
        # The slice is resolved before the backward pass, because arrays in the key may change.
        offset, shape, strides = _layout.sliced(
            self.shape, _layout.compact_strides(self.shape), key
        )

        def scatter(g: Array) -> Array:
            whole = g._empty(self.shape, g.dtype)
            whole.fill(0)
            whole._strided(shape, strides, offset)[...] = g
            return whole

        return _op_result(self.data[key], (self, scatter))

    def take(self, indices: Any, axis: int | None = None) -> "Tensor":
        """Gather along an axis. The gradients of a repeated index are summed in index order."""
        if axis is None:
            return self.reshape(-1).take(indices, 0)
        along = _layout.axis(axis, self.ndim)
        rows = _take.host_indices(indices, self.shape[along])
        y = self.data.take(rows, along)
        return _op_result(y, (self, lambda g: _take.take_gradient(g, rows, along, self.shape)))


def _op_result(data: Array, *sources: tuple[Any, Rule], **available: Any) -> Tensor:
    """Wrap an op's result. Each rule receives the `available` values that its parameters name."""
    tensor = Tensor(data, requires_grad=False)
    if _operands.is_float(data):
        tensor._sources = [
            _Edge(source, rule, available)
            for source, rule in sources
            if isinstance(source, Tensor) and source.requires_grad
        ]
        tensor.requires_grad = bool(tensor._sources)
    return tensor


def where(mask: Array, yes: Any, no: Any) -> Any:
    """Return `yes` where the mask is true, and `no` elsewhere: a Tensor if either is one."""
    if not isinstance(yes, Tensor) and not isinstance(no, Tensor):
        return select(mask, yes, no)
    chosen = select(mask, *(each.data if isinstance(each, Tensor) else each for each in (yes, no)))
    return _op_result(
        chosen,
        (yes, lambda g, mask: select(mask, g, 0)),
        (no, lambda g, mask: select(mask, 0, g)),
        mask=mask,
    )


def _as_operands(*given: Any) -> list[Any]:
    """Leave numbers as they are, and convert the rest to arrays on the first array's device."""
    values = [each.data if isinstance(each, Tensor) else each for each in given]
    first = next(each for each in values if isinstance(each, Array))
    return [v if _operands.is_number(v) else _operands.operand(first, v) for v in values]


def _matmul(first: Any, second: Any) -> Tensor:
    a, b = _as_operands(first, second)
    y = a @ b
    # A vector is treated as a matrix of one row or of one column.
    rows: Array = a[None] if a.ndim == 1 else a
    columns: Array = b[:, None] if b.ndim == 1 else b
    batch = _layout.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    shape = (*batch, rows.shape[-2], columns.shape[-1])

    def transposed(m: Array) -> Array:
        return m.permute(*range(m.ndim - 2), -1, -2)

    def a_grad(g: Array, columns: Array) -> Array:
        batched = g.reshape(shape) @ transposed(columns)
        return _gradients.unbroadcast(batched, rows.shape).reshape(a.shape)

    def b_grad(g: Array, rows: Array) -> Array:
        if columns.ndim == 2:  # One matmul replaces a batch of them and their sum.
            tall = math.prod(shape[:-1])
            flat = rows.reshape(tall, rows.shape[-1]).T @ g.reshape(tall, shape[-1])
            return flat.reshape(b.shape)
        return transposed(rows) @ g.reshape(shape)

    return _op_result(y, (first, a_grad), (second, b_grad), rows=rows, columns=columns)
