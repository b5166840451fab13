import math
import random

import pytest

from covey import PerformanceEMA


@pytest.mark.parametrize("alpha", [0.01, 0.1, 1.0])
def test_it_is_the_inverse_of_a_weighted_mean_of_seconds_per_sample(alpha):
    rng, ema, history = random.Random(0), PerformanceEMA(alpha), []
    for _ in range(50):
        size, seconds = rng.randint(1, 100), rng.uniform(0.01, 5)
        history.insert(0, seconds / size)
        weights = [(1 - alpha) ** age for age in range(len(history))]
        expected = sum(weights) / sum(weight * cost for weight, cost in zip(weights, history, strict=True))
        assert ema.update(size, seconds) == ema.samples_per_second == pytest.approx(expected)


def test_pauses_are_left_out_of_the_interval():
    now = 0
    ema = PerformanceEMA(1.0, clock=lambda: now)
    now += 1
    with ema.pause():
        with ema.pause():
            now += 100
        now += 100
        with pytest.raises(ValueError, match="paused"):
            ema.update(1)
    now += 1
    assert ema.update(10) == 5
    now += 100
    ema.reset_timer()
    now += 4
    assert ema.update(10) == 2.5


@pytest.mark.parametrize(("size", "interval"), [(0, 1), (-1, 1), (math.nan, 1), (1, -1), (1, math.nan)])
def test_bad_input_changes_nothing(size, interval):
    ema = PerformanceEMA()
    with pytest.raises(ValueError, match="must be"):
        ema.update(size, interval)
    assert ema.update(6, 2) == pytest.approx(3)


def test_edges():
    assert math.isfinite(PerformanceEMA().update(1, 0))
    with pytest.raises(ValueError, match="alpha"):
        PerformanceEMA(0)
