"""The load-balancing samplers."""

import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from covey.data import LoadBalancingDistributedBatchSampler as BatchSampler
from covey.data import LoadBalancingDistributedSampler as Sampler
from tests.cluster.ranks import on_ranks, rank

costs = st.lists(st.integers(0, 50), max_size=40)


def samplers(dataset, ranks, **options):
    return [Sampler(dataset, float, ranks, rank, **options) for rank in range(ranks)]


@given(costs, st.integers(1, 5), st.booleans(), st.booleans())
def test_each_step_takes_neighbours_in_the_order_of_cost(dataset, ranks, shuffle, drop_last):
    everyone = samplers(dataset, ranks, shuffle=shuffle, drop_last=drop_last)
    rows = list(zip(*everyone, strict=True))
    assert len(rows) == len(everyone[0]) == (len(dataset) + (0 if drop_last else ranks - 1)) // ranks
    wrapped = (sorted(dataset) * ranks)[: len(rows) * ranks]
    expected = [wrapped[start : start + ranks] for start in range(0, len(wrapped), ranks)]
    assert sorted([dataset[index] for index in row] for row in rows) == sorted(expected)
    assert len({index for row in rows for index in row}) == min(len(dataset), len(rows) * ranks)


def test_epochs_differ_and_noise_trades_balance_for_mixing():
    def rows(epoch, level):
        everyone = samplers(range(400), 4, random_level=level)
        for sampler in everyone:
            sampler.set_epoch(epoch)
        return list(zip(*everyone, strict=True))

    assert rows(0, 0) == rows(0, 0) != rows(1, 0)
    assert set(rows(0, 0)) == set(rows(1, 0))
    assert sorted(index for row in rows(0, 0.1) for index in row) == list(range(400))
    assert 10 < max(max(row) - min(row) for row in rows(0, 0.1)) < 60


@given(costs, st.integers(1, 5), st.booleans())
def test_all_ranks_get_as_many_batches(dataset, ranks, drop_last):
    def by_budget(indices):
        batches, spent = collections.defaultdict(list), 0
        for index in indices:
            batches[(spent := spent + dataset[index]) // 60].append(index)
        return list(batches.values())

    inner = samplers(dataset, ranks)
    outer = [BatchSampler(sampler, by_budget, drop_last) for sampler in inner]
    for epoch in range(2):
        for sampler in outer:
            sampler.set_epoch(epoch)
        own = [by_budget(list(sampler)) for sampler in inner]
        count = (min if drop_last else max)(map(len, own))
        assert [list(sampler) for sampler in outer] == [(batches * count)[:count] for batches in own]
        assert {len(sampler) for sampler in outer} == {count}


@on_ranks(2)
def test_a_loader_on_real_ranks():
    dataset = [5, 1, 6, 2]
    loader = DataLoader(dataset, sampler=Sampler(dataset, float, shuffle=False))
    assert [batch.item() for batch in loader] == [[1, 5], [2, 6]][rank()]


def test_bad_input():
    cases = {
        "init_process_group": lambda: Sampler([1], float),
        "rank 2 is not among 2": lambda: Sampler([1], float, 2, 2),
        "random_level": lambda: Sampler([1], float, 1, 0, random_level=2),
        "sample 1's cost": lambda: Sampler([1, "nan"], float, 1, 0),
        "must not have drop_last": lambda: BatchSampler(Sampler([1], float, 1, 0, drop_last=True), list),
        "no batch for rank 0": lambda: len(BatchSampler(Sampler([1, 2], float, 2, 0), lambda own: [own] * own[0])),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
