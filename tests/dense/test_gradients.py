"""These tests check that each expression has the same gradients in hotrows as in torch."""

import operator

import numpy as np
import pytest
import torch
from dense_support import FLOATS, assert_same, pair

from hotrows import InvalidRequest
from hotrows_server import dense
from hotrows_server.dense import Tensor


def largest(x, axes):
    return x.max(axes) if isinstance(x, Tensor) else x.amax(axes)


def least(x, axes):
    return x.min(axes) if isinstance(x, Tensor) else x.amin(axes)


def take(x, rows, axis):
    return x.take(rows, axis) if isinstance(x, Tensor) else x[(slice(None),) * axis + (rows,)]


def where(mask, yes, no):
    return (dense if isinstance(mask, dense.Array) else torch).where(mask, yes, no)


def backwards(x):
    return x[::-1] if isinstance(x, Tensor) else x.flip(0)


ROWS = np.array([[2, 0, 2], [-1, 2, 0]])
CASES = {
    "add": (lambda a, b: a + b + 1, [(3, 1, 5), (4, 1)]),
    "subtract": (lambda a, b: 2 - a - b, [(), (4, 5)]),
    "multiply": (lambda a, b: 3 * a * b * a, [(4, 5), (5,)]),
    "divide": (lambda a, b: a / (b * b + 1) / 2 + 1 / (abs(a) + 1), [(4, 5), (4, 1)]),
    "power": (lambda a, b: (abs(a) + 0.5) ** b + a**2 + a**3 + 2**b + a**0, [(4, 5), (5,)]),
    "functions": (lambda a: (-a).exp() + (a * a + 2).log().sqrt() + a.tanh(), [(7, 3)]),
    "activations": (lambda a: a.relu() * a.sigmoid(), [(33,)]),
    "maximum": (lambda a, b: a.maximum(b) + 2 * a.minimum(b) + a.maximum(a), [(4, 5), (5,)]),
    "sums": (lambda a: a.sum((0, 2)) * a.mean() + a.mean(-1).sum(0), [(3, 4, 5)]),
    "extremes": (lambda a: largest(a, (0, 2)) + least(a, 1).sum(), [(3, 4, 5)]),
    "ties": (lambda a: largest(a.relu() * 0 + a.broadcast_to(3, 4), 0), [(4,)]),
    "matrices": (lambda a, b: a @ b.T, [(7, 5), (3, 5)]),
    "batches": (lambda a, b: a @ b, [(2, 1, 4, 5), (3, 5, 2)]),
    "batch by matrix": (lambda a, b: a @ b, [(2, 3, 4, 5), (5, 2)]),
    "matrix by batch": (lambda a, b: a @ b, [(4, 5), (3, 5, 2)]),
    "vectors": (lambda a, b, c: (a @ b @ c) * (a @ a), [(4,), (2, 4, 5), (5,)]),
    "views": (lambda a: a.permute(2, 0, -2).reshape(5, -1).broadcast_to(2, 5, 12), [(3, 4, 5)]),
    "slices": (lambda a: backwards(a)[1:, None, ::2] * a[0, 1], [(4, 5)]),
    "rows": (lambda a: a[ROWS] * take(a, ROWS, 1).sum(), [(4, 5)]),
    "rows of a vector": (lambda a: a[ROWS], [(9,)]),
    "where": (
        lambda a, b: where((a > -1) & (a < b), a * a, b) + where(a > 0, 2, a),
        [(4, 5), (5,)],
    ),
    "detach": (lambda a: a * a.detach(), [(4,)]),
    "empty": (lambda a, b: (a @ b).sum(0) + a[np.int64([])].sum(), [(0, 3), (3, 2)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_torch(put, name):
    expression, shapes = CASES[name]
    rng = np.random.default_rng(0)
    for _ in range(3):
        arrays, values = zip(*(pair(rng, put, shape, "float32") for shape in shapes), strict=True)
        ours = [Tensor(each) for each in arrays]
        theirs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in values]
        result, expected = expression(*ours), expression(*theirs)
        np.testing.assert_allclose(result.numpy(), expected.detach(), rtol=1e-5, atol=1e-5)
        seed, seeds = pair(rng, put, result.shape, "float32")
        result.backward(seed)
        expected.backward(torch.tensor(seeds, dtype=torch.float64))
        for mine, other in zip(ours, theirs, strict=True):
            assert (mine.grad.shape, mine.grad.device) == (mine.shape, mine.device)
            np.testing.assert_allclose(mine.grad, other.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_hot_rows_gradients_are_summed_in_float32(put, dtype):
    table = Tensor(put(np.zeros((3, 2)), dtype))
    table[np.full(4096, 2)].sum().backward()
    assert_same(table.grad, np.array([[0, 0], [0, 0], [4096, 4096]], dtype))


def test_a_mean_of_more_values_than_float16_can_count(put):
    x = Tensor(put(np.ones(2**17), "float16"))
    x.mean().backward()
    assert set(x.grad.tolist()) == {2.0**-17}


def test_gradients_accumulate_and_are_the_tensors_own(put):
    a, b = Tensor(put([1.0, 2])), Tensor(put([3.0, 4]))
    constant = Tensor(put([5.0, 6]), requires_grad=False)
    loss = (a + b + put([1.0, 1]) * constant).sum()
    loss.backward()
    a.grad *= 10
    loss.backward()
    assert (a.grad.tolist(), b.grad.tolist(), constant.grad) == ([11, 11], [2, 2], None)
    a.data -= a.grad
    assert a.tolist() == [-10, -9]
    a.data = a * 2
    b.data = [0.5, 1]
    total = a.data.maximum(b).sum()
    total += 1
    assert f"{total:.2f}" == "2.50" and total.requires_grad


def test_gradients_return_to_their_device_and_dtype(put):
    a, b = Tensor(put([1.0, 2])), Tensor([3.0, 4], device="numpy")
    (a * b + b.to(a.device) + a.astype("float16").astype("float32")).sum().backward()
    assert (a.grad.device, a.grad.tolist()) == (a.device, [4, 5])
    assert (b.grad.device, b.grad.tolist()) == ("numpy", [2, 3])


def test_backward_handles_deep_and_wide_graphs():
    x = y = z = Tensor(1.0, device="cpu")
    for _ in range(5000):
        y = y + 1
    for _ in range(60):
        z = (z + z) / 2
    (y + z).backward()
    assert x.grad.item() == 2


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.backward(), r"shape \(2,\) needs a gradient"),
        (lambda x: x.backward([1.0]), r"the gradient must have shape \(2,\)"),
        (lambda x: x.detach().sum().backward(), "depends on none that requires gradients"),
        (lambda x: Tensor([1, 2]), "takes floats, not int64"),
        (lambda x: x[[2]], "index 2 at position 0 is out of range"),
        (lambda x: dense.matmul(x.data, x), "keeps no gradients"),
        (lambda x: operator.isub(x, 1), "take a step with `w.data -= ...`"),
    ],
)
def test_bad_arguments_give_clear_errors(wrong, message):
    with pytest.raises(InvalidRequest, match=message):
        wrong(Tensor([1.0, 2], device="cpu"))


def assert_rejected_as_changed(loss, *tensors):
    with pytest.raises(InvalidRequest, match="changed in place"):
        loss.backward()
    assert all(tensor.grad is None for tensor in tensors)


CHANGES = {
    "a step": lambda a: a.__isub__(1),
    "a fill": lambda a: a.fill(7),
    "a view": lambda a: a.T[0].__setitem__(1, 9),
    "another array of the same memory": lambda a: dense.from_dlpack(a).fill(7),
    "another library": lambda a: torch.from_dlpack(a).fill_(7),
}


@pytest.mark.parametrize("change", CHANGES)
def test_backward_rejects_an_array_that_was_changed_in_place(put, change):
    for used in (operator.mul, operator.matmul, operator.truediv, lambda w, x: w.maximum(x)):
        w, bias, x = Tensor(put([[1.0, 2], [3, 4]])), Tensor(put(1.0)), put([[5.0, 6], [7, 8]])
        loss = used(w, x).sum() + bias
        CHANGES[change](x)
        assert_rejected_as_changed(loss, w, bias)


def test_backward_rejects_a_changed_parameter_result_or_mask(put):
    w, mask = Tensor(put([1.0, 2])), put([True, False])
    result = w.exp()
    losses = (w * w).sum(), w.max(), result.sum(), dense.where(mask, w, 0).sum()
    w.data -= 1
    result.data[0] = 0
    mask ^= True
    for loss in losses:
        assert_rejected_as_changed(loss, w)


def test_backward_rejects_borrowed_memory_that_its_owner_changed():
    w, owner = Tensor([1.0, 2], device="cpu"), np.float32([3, 4])
    loss = (w * dense.from_dlpack(owner)).sum()
    owner[0] = 0
    assert_rejected_as_changed(loss, w)


def test_changes_to_what_backward_does_not_read_leave_its_gradient_right(put):
    w, batches = Tensor(put([1.0, 2])), put([[3.0, 4], [5, 6]])
    rows, start = np.array([0, 0]), np.array(1)
    loss = (w * batches[0]).sum() + (w + batches[1]).sum() + w[rows].sum() + w[start:].sum()
    batches[1], rows[:], start[...] = 0, 1, 0
    w.data -= 1
    loss.backward()
    assert w.grad.tolist() == [3 + 1 + 2, 4 + 1 + 1]
