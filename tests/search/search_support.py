"""This module checks search results against a brute-force search in float64."""

import numpy as np

METRICS = ["dot", "cosine", "l2"]


def exact_scores(queries, rows, metric):
    queries, rows = np.asarray(queries, np.float64), np.asarray(rows, np.float64)
    if metric == "l2":
        return np.array([((rows - query) ** 2).sum(axis=1) for query in queries])
    scores = queries @ rows.T
    if metric == "dot":
        return scores
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
    return np.divide(scores, lengths, out=np.zeros_like(scores), where=lengths > 0)


def check(table, queries, k, metric, exclude=None, *, exact=False, contents=None):
    """With `exact`, float32 holds every sum, so even the order of ties must match."""
    hits = table.search(queries, k=k, metric=metric, exclude=exclude)
    keys, rows = contents or table.to_numpy()  # Sorted by key.
    sign = 1 if metric == "l2" else -1
    assert hits.keys.shape == hits.scores.shape == (len(queries), k)
    assert (hits.keys.dtype, hits.scores.dtype) == (keys.dtype, np.float32)
    for q, scores in enumerate(exact_scores(queries, rows, metric)):
        allowed = np.arange(len(keys))
        if exclude is not None and len(exclude[q]):
            allowed = allowed[~np.isin(keys, np.array(list(exclude[q]), keys.dtype))]
        best = allowed[np.argsort(sign * scores[allowed], kind="stable")[:k]]
        assert hits.counts[q] == len(best)
        found, got = hits.keys[q, : len(best)], hits.scores[q, : len(best)]
        assert (hits.scores[q, len(best) :] == sign * np.inf).all()
        if exact:
            assert found.tolist() == keys[best].tolist()
            assert got.tolist() == scores[best].tolist()
            continue
        positions = np.searchsorted(keys, found)
        assert (keys[positions] == found).all() and len(set(positions)) == len(best)
        assert np.isin(positions, allowed).all()
        slack = 1e-4 * np.abs(scores).max(initial=0)
        np.testing.assert_allclose(got, scores[positions], rtol=0, atol=slack)
        np.testing.assert_allclose(got, scores[best], rtol=0, atol=slack)
        steps = sign * np.diff(got)
        assert (steps >= 0).all() and (found[:-1] < found[1:])[steps == 0].all()
    return hits


def draw_queries(rng, count, dim):
    """Every dtype holds these values, so no table rounds them."""
    return (rng.integers(-127, 128, (count, dim)) / 64).astype(np.float32)
