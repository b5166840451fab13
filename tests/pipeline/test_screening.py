"""The verdicts of a stage's replicas, in orders of events that a real run meets only by chance."""

from covey.pipeline.screening import Screener
from covey.run.screening import Measures

USUAL, ABSURD = 1.0, 1e6


class Stage:
    """Its first replica has trained for an epoch, while the second had no work."""

    def __init__(self):
        self.replicas = {name: Screener(name) for name in ("first", "second")}
        assert self.attempt(first=USUAL)

    def attempt(self, *, commits=True, **norms):
        claims = {name: own.claim(Measures(norms.get(name, 0)), is_alone=False) for name, own in self.replicas.items()}
        [is_admitted] = {replica.admits(b"attempt", claims) for replica in self.replicas.values()}
        for replica in self.replicas.values() if is_admitted else ():
            replica.note_commit(b"attempt" if commits else b"a later one, which they missed")
        return is_admitted


def test_a_rise_that_one_replica_sees_first_counts_once_the_other_sees_it():
    stage = Stage()
    assert not stage.attempt(first=ABSURD)
    assert stage.attempt(first=ABSURD, second=ABSURD)
    assert stage.attempt(first=ABSURD)


def test_a_newcomer_cannot_raise_the_norms_by_itself():
    stage = Stage()
    stage.replicas["second"] = Screener("second")
    assert not stage.attempt(second=ABSURD)
    assert not stage.attempt(first=USUAL, second=ABSURD)
    assert [replica.strikes for replica in stage.replicas.values()] == [0, 2]


def test_an_attempt_that_another_stage_refuses_does_not_raise_the_norms():
    stage = Stage()
    assert stage.attempt(first=ABSURD, second=ABSURD, commits=False)
    assert not stage.attempt(first=USUAL, second=ABSURD)
