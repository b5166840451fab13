"""Tempting simplifications of the round protocol. The simulator must catch every one."""

import contextlib
from unittest import mock

from covey.averaging.round.messages import Done, Evict, Leave, Published
from covey.averaging.round.protocol import Phase, Round
from covey.averaging.round.runner import RoundRunner

REAL = {name: getattr(Round, name) for name in ("_restart", "_shrink")}
REAL_SEND, REAL_ON_ENVELOPE = RoundRunner.send, RoundRunner._on_envelope


def never_sending(is_dropped):
    def send(runner, member, message, data=None):
        if not is_dropped(runner._round, message):
            REAL_SEND(runner, member, message, data)

    return mock.patch.object(RoundRunner, "send", send)


def untagged_data():
    return mock.patch.object(Round, "_is_current", return_value=True)


def keeping_staging_over_a_restart():
    def restart(self):
        kept = dict(self._attempt.staging._chunks)
        REAL["_restart"](self)
        staging = self._attempt.staging
        add = staging.add
        staging.add = lambda message, data: add(message, kept.get(message.chunk, data))

    return mock.patch.object(Round, "_restart", restart)


def losing_on_hearsay():
    def on_view(self, sender, view):
        self._announced[sender] = view
        self._shrink({member: "hearsay" for member in self.peers if member not in view})

    return mock.patch.object(Round, "_on_view", on_view)


def taking_a_lost_members_result():
    def shrink(self, lost):
        fetch = self._donor, self._fetched
        REAL["_shrink"](self, lost)
        self._donor, self._fetched = fetch

    def on_envelope(runner, link, envelope, payload):
        round_, message = runner._round, envelope.message
        is_result = isinstance(message, Published) and message.is_fetched
        if round_ and round_.phase is Phase.RUNNING and is_result and round_._donor not in round_.view:
            round_._on_fetched(message, payload)
            round_._advance()
        else:
            REAL_ON_ENVELOPE(runner, link, envelope, payload)

    return _both(
        mock.patch.object(Round, "_shrink", shrink), mock.patch.object(RoundRunner, "_on_envelope", on_envelope)
    )


def not_waiting_for_equal_views():
    def send_or_fetch(self, offer, real=Round._send_or_fetch):
        self._attempt.send_inputs(offer)
        real(self, offer)

    return mock.patch.object(Round, "_send_or_fetch", send_or_fetch)


def no_evict():
    return never_sending(lambda round_, message: isinstance(message, Evict))


def one_sided_loss():
    return never_sending(lambda round_, message: isinstance(message, Leave) and not (round_ and round_.farewell))


def silent_cancel():
    return never_sending(lambda round_, message: isinstance(message, Leave) and round_.farewell and not round_.outcome)


def silent_drop():
    return never_sending(lambda round_, message: isinstance(message, Leave) and round_.farewell and round_.outcome)


def no_done_after_a_fetch():
    return never_sending(lambda round_, message: isinstance(message, Done) and round_._fetched)


@contextlib.contextmanager
def _both(one, other):
    with one, other:
        yield


SHORTCUTS = [
    untagged_data,
    keeping_staging_over_a_restart,
    losing_on_hearsay,
    taking_a_lost_members_result,
    not_waiting_for_equal_views,
    no_evict,
    one_sided_loss,
    silent_cancel,
    silent_drop,
    no_done_after_a_fetch,
]
