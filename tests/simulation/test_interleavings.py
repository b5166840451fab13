from unittest import mock

import pytest

from covey.averaging.round.attempt import Offer
from covey.averaging.round.messages import NewView
from covey.averaging.round.protocol import Round
from tests.simulation.interleavings import Party, interleaving
from tests.simulation.loop import BrokenPromise


def test_any_order_of_messages_and_faults_ends_in_agreement():
    ends = set().union(*map(interleaving, range(2000)))
    assert {"regroups", "evicted", (0, 1, 2), (0, 2)} <= ends


def drafting_the_last_chunk():
    def draft(self, weight, chunks):
        self._attempt.send_inputs(Offer(weight, b"", chunks))

    return mock.patch.object(Round, "draft", draft)


def regrouping_before_the_views_agree():
    return mock.patch.object(Round, "_must_regroup", lambda self: self.regroups)


def clients_that_regroup_by_themselves():
    def must_regroup(self, real=Round._must_regroup):
        return real(self) or (self.regroups and self._views_agree() and self._finished_elsewhere() is None)

    return mock.patch.object(Round, "_must_regroup", must_regroup)


def regrouping_unannounced():
    def send(self, member, message, data=None, real=Party.send):
        real(self, member, NewView(message.view) if isinstance(message, NewView) else message, data)

    return mock.patch.object(Party, "send", send)


FIRST_SEEDS = {clients_that_regroup_by_themselves: 19_698}  # The search for this one would be long.


@pytest.mark.parametrize(
    "shortcut",
    [
        drafting_the_last_chunk,
        regrouping_before_the_views_agree,
        clients_that_regroup_by_themselves,
        regrouping_unannounced,
    ],
)
def test_each_shortcut_breaks_a_promise(shortcut):
    first = FIRST_SEEDS.get(shortcut, 0)
    with shortcut(), pytest.raises(BrokenPromise, match=r"hang|different results|does not hold the mean"):
        list(map(interleaving, range(first, first + 100_000)))
