"""Against listing every value's address."""

import random

import torch

from covey.averaging.arguments import check_alpha


def test_views_are_refused_exactly_if_a_value_is_in_them_twice():
    chance, places, verdicts = random.Random(0), torch.arange(100.0), set()
    for _ in range(1000):
        views = []
        for dimensions in chance.choices(range(4), k=chance.randint(1, 3)):
            sizes, strides = chance.choices(range(4), k=dimensions), chance.choices(range(1, 9), k=dimensions)
            views.append(places.as_strided(sizes, strides, chance.randrange(12)))
        listed = [place for view in views for place in view.flatten().tolist()]
        try:
            is_accepted = check_alpha(0.5, views) == 0.5
        except ValueError:
            is_accepted = False
        assert is_accepted == (len(set(listed)) == len(listed))
        assert check_alpha(1, views) == 1
        verdicts.add(is_accepted)
    assert verdicts == {True, False}
