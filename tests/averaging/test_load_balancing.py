import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.averaging import load_balance_peers


def duration(counts, bandwidths):
    """The time of the slowest peer that may own a slice, in values over bandwidth."""
    size, others = sum(counts), len(counts) - 2
    return max((size + others * count) / speed for count, speed in zip(counts, bandwidths, strict=True) if speed)


@given(st.lists(st.sampled_from([0, 10, 11, 13, 17, 20, 30, 100]), min_size=2, max_size=4).filter(any))
def test_no_split_is_faster_by_more_than_one_value(bandwidths):
    size = 24
    choices = [range(size + 1) if speed else [0] for speed in bandwidths]
    splits = ([*head, size - sum(head)] for head in itertools.product(*choices[:-1]))
    best = min(duration(counts, bandwidths) for counts in splits if counts[-1] in choices[-1])
    counts = load_balance_peers(size, bandwidths)
    assert sum(counts) == size
    assert all(count in choice for count, choice in zip(counts, choices, strict=True))
    assert duration(counts, bandwidths) <= best + (len(counts) - 2) / min(filter(None, bandwidths)) + 1e-9


@pytest.mark.parametrize(
    ("size", "bandwidths", "min_size", "counts"),
    [
        (10, [None, None, None], 0, (4, 3, 3)),
        (60, [None, 5, 0, 5], 0, (20, 20, 0, 20)),
        (100, [90, 10], 0, (90, 10)),
        (100, [90, 10], 11, (100, 0)),
        (5, [1, 2], 1000, (0, 5)),
        (0, [1, 1], 0, (0, 0)),
        (10**15 + 1, [1e-300, 1e300, 1e300], 0, (0, 5 * 10**14 + 1, 5 * 10**14)),
    ],
)
def test_known_splits(size, bandwidths, min_size, counts):
    assert load_balance_peers(size, bandwidths, min_size) == counts


@pytest.mark.parametrize("bandwidths", [[], [0, 0], [-1, 1], [float("nan")], [float("inf")]])
def test_impossible_bandwidths_are_refused(bandwidths):
    with pytest.raises(ValueError, match="bandwidth"):
        load_balance_peers(10, bandwidths)
