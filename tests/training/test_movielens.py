"""This test trains on MovieLens, and compares the result with a reference and with a second run."""

from movielens_support import check_against_reference, train
from support import same_bits


def test_movielens_matches_the_reference_and_itself(remote, device):
    user, item, rmse = train(remote)
    check_against_reference(device, user, item, rmse)
    again = train(remote)
    assert same_bits(again[0], user) and same_bits(again[1], item)
