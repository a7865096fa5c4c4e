"""These property tests compare reads and training with torch.

Hypothesis picks the shape of each case, and a seeded generator fills in the values.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hotrows import SGD, Adagrad, Lookup, Pool
from support import QUICK, make

dims = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 33, 64, 130])
seeds = st.integers(0, 2**32)
dtypes = st.sampled_from(["float32", "float16", "bfloat16"])
bag_styles = st.fixed_dictionaries(
    {
        "bags": st.integers(1, 40),
        "longest": st.sampled_from([1, 3, 9, 70, 300]),
        "form": st.sampled_from(["lengths", "offsets", "2-D", "lists"]),
        "padded": st.booleans(),
        "weighted": st.booleans(),
    }
)


def draw_pool(rng, num_rows, mode, bags, longest, form, padded, weighted):
    """Return a random Pool, and a function that computes the same result in torch."""
    lengths = np.full(bags, longest) if form == "2-D" else rng.integers(longest + 1, size=bags)
    offsets = np.concatenate([[0], lengths.cumsum()])
    ids = rng.zipf(1.3, offsets[-1]) % num_rows
    weights = rng.normal(size=len(ids)).astype("f4") if weighted and mode == "sum" else None
    padding = 1 % num_rows if padded else None
    given_as = {
        "lengths": lambda: {"ids": ids, "lengths": lengths},
        "offsets": lambda: {"ids": ids, "offsets": offsets},
        "2-D": lambda: {"ids": ids.reshape(bags, longest)},
        "lists": lambda: {"ids": [bag.tolist() for bag in np.split(ids, offsets[1:-1])]},
    }[form]()

    def reference(weight):
        return F.embedding_bag(
            torch.from_numpy(ids),
            weight,
            torch.from_numpy(offsets[:-1]),
            mode=mode,
            per_sample_weights=None
            if weights is None
            else torch.from_numpy(weights).to(weight.dtype),
            padding_idx=padding,
        )

    return Pool("T", **given_as, mode=mode, weights=weights, padding_id=padding), reference


def fresh(db, rng, num_rows, dim, **options):
    if db.tables():
        db.drop_table("T")
    table = make(db, rng.normal(size=(num_rows, dim)), **options)
    return table, torch.from_numpy(table.to_numpy()[1]).double()


@settings(max_examples=40 if QUICK else 150)
@given(
    seeds,
    st.integers(1, 200),
    dims,
    dtypes | st.just("int8"),
    st.sampled_from(["sum", "mean", "max"]),
    bag_styles,
)
def test_reads(db, seed, num_rows, dim, dtype, mode, style):
    rng = np.random.default_rng(seed)
    _, weight = fresh(db, rng, num_rows, dim, dtype=dtype)
    pool, reference = draw_pool(rng, num_rows, mode, **style)
    ids = rng.integers(num_rows, size=(style["bags"], 3))
    pooled, looked_up = db.read([pool, Lookup("T", ids)])
    np.testing.assert_array_equal(looked_up.rows, F.embedding(torch.from_numpy(ids), weight))
    np.testing.assert_allclose(pooled.rows, reference(weight), rtol=1e-5, atol=2e-4)


optimizers = st.one_of(
    st.builds(SGD, st.sampled_from([0.01, 0.5])),
    st.builds(
        Adagrad,
        st.sampled_from([0.01, 0.5]),
        lr_decay=st.sampled_from([0, 0.3]),
        initial_accumulator_value=st.sampled_from([0, 0.1]),
        eps=st.sampled_from([1e-10, 1e-2]),
    ),
)


@pytest.mark.heavy
@settings(max_examples=30 if QUICK else 120)
@given(
    seeds,
    st.integers(1, 200),
    dims,
    dtypes,
    optimizers,
    st.sampled_from(["sum", "mean"]),
    bag_styles,
)
@pytest.mark.floats
def test_training(db, seed, num_rows, dim, dtype, optimizer, mode, style):
    rng = np.random.default_rng(seed)
    table, weight = fresh(db, rng, num_rows, dim, dtype=dtype, optimizer=optimizer)
    weight.requires_grad_()
    # Without momentum, torch's step on a dense gradient is its step on a sparse one.
    reference_optimizer = getattr(torch.optim, type(optimizer).__name__)(
        [weight], **vars(optimizer)
    )
    spacing = {"float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
    for _ in range(3):
        pool, reference = draw_pool(rng, num_rows, mode, **style)
        lookup = Lookup("T", rng.integers(num_rows, size=(2, style["bags"])))
        pool_grads = rng.normal(size=(style["bags"], dim)).astype("f4")
        lookup_grads = rng.normal(size=(2, style["bags"], dim)).astype("f4")
        db.write([pool.backward(pool_grads), lookup.backward(lookup_grads)])

        reference_optimizer.zero_grad()
        reference(weight).backward(torch.from_numpy(pool_grads).double())
        weight[torch.from_numpy(lookup.ids)].backward(torch.from_numpy(lookup_grads).double())
        reference_optimizer.step()
        ours = table.to_numpy()[1]
        np.testing.assert_allclose(ours, weight.detach(), rtol=spacing, atol=2e-4)
        # Resynchronise the rows, so that rounding errors do not accumulate.
        weight.data.copy_(torch.from_numpy(ours))
