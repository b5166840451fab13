"""Whether a run is healthy, and if not, what is wrong, on which peer, and what to do.

It rests on one report from each peer, so `covey status` and a monitor that has watched for weeks say the same.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence

from covey.monitor.links import cost_of, thin_end
from covey.monitor.peer import WatchedPeer
from covey.monitor.view import Level, SaveView, Verdict
from covey.run.progress import stages_of
from covey.run.vitals import HISTORY_BYTES, UPDATE, Weights
from covey.utils.text import printable

STALL_SECONDS, CHECKPOINT_SECONDS = 120.0, 3600.0

_STUCK_SECONDS, _FIRST_BATCH_SECONDS, _TIMES_THE_USUAL = 5.0, 300.0, 5
_LEAST_WINDOW = 6.0  # A run's first moments say little.
_MUCH_WAITING, _MUCH_SENDING, _SLOWDOWN, _MUCH_LONGER = 0.3, 0.5, 0.4, 1.5
_MOST_NAMED = 3


def judge_live_run(
    trainers: list[WatchedPeer], missing: list[str], saves: list[SaveView], now: float, epoch_is_full: bool
) -> Verdict:
    """`trainers` come furthest first."""
    answering = [peer for peer in trainers if not peer.is_silent]
    if not answering:
        return Verdict("alarm", "unreachable", "No peer answers. Check their machines, and this one's network.")
    at_work = [peer for peer in answering if peer.is_at_work]
    for findings in (
        _non_finite(answering, "alarm"),
        _fork(at_work, len(answering)),
        _silence([peer.name for peer in trainers if peer.is_silent]),
        _stall(answering, epoch_is_full),
        _damage(answering),
        _pace([peer for peer in at_work if not peer.progress.place and peer.recent.uptime >= _LEAST_WINDOW]),
        _silence(missing),
        _non_finite(answering, "warning"),
        _exposure(trainers, saves, now),
    ):
        if verdict := next(findings, None):
            return verdict
    text = f"The run is healthy, with {len(trainers)} peers."
    if all(peer.progress.occupation == "paused" for peer in trainers):
        text += " All are paused, as for an evaluation."
    if odd := sorted(peer.name for peer in trainers if peer.differs):
        text += f" The weights of {_listed(odd)} differ slightly, as on unlike hardware, and are averaged at times."
    return Verdict("ok", "healthy", text)


def judge_finished_run(epoch: int, saves: list[SaveView], holders: list[WatchedPeer]) -> Verdict:
    end = f"The run has finished, at epoch {epoch:,}."
    if final := [save for save in saves if save.epoch == epoch]:
        return Verdict("ok", "finished", f"{end} The model is in {_listed([save.place for save in final])}.")
    if holders:
        where = f"No file of it is known, but {_listed([peer.name for peer in holders])} can still give it"
        return Verdict("ok", "finished", f"{end} {where}: run covey export.")
    return Verdict(
        "ok", "finished", f"{end} No peer has told where it saved the model. {_about_checkpoint(saves)}".strip()
    )


def judge_empty_run(run_id: str, epoch: int | None, saves: list[SaveView]) -> Verdict:
    """`epoch` is the last at which it was seen, if ever."""
    if epoch is None:
        return Verdict("warning", "waiting", f"No peer is in a run named '{run_id}'. Start one, or check the name.")
    text = f"All peers have gone, at epoch {epoch:,}. Start them again. {_about_checkpoint(saves)}"
    return Verdict("alarm", "abandoned", text.strip())


def _non_finite(peers: list[WatchedPeer], level: Level) -> Iterator[Verdict]:
    """Only a loss or an update is worth an alarm. A program's best score so far may well begin as infinity."""

    def names_of(peer: WatchedPeer) -> list[str]:
        return [name for name in peer.recent.non_finite if level != "alarm" or name == UPDATE or "loss" in name.lower()]

    if broken := list(filter(names_of, peers)):
        what = _listed(list(dict.fromkeys(printable(name) for peer in broken for name in names_of(peer))))
        remedy = "Roll back with a lower rate" if len(broken) == len(peers) else "Check the data and precision there"
        yield _blame(level, "not finite", broken, lambda who: f"NaN or infinity in {what}, on {who}. {remedy}.")


def _fork(peers: list[WatchedPeer], count: int) -> Iterator[Verdict]:
    """A peer that merely lags has a state that the furthest had, or at least hears of all the others."""
    trained = [peer for peer in peers if peer.progress.epoch and peer.recent.epochs and not peer.recent.fault]

    def is_apart(peer: WatchedPeer) -> bool:
        pair = trained[0], peer
        lags = any(a.progress.version.history[:HISTORY_BYTES] in b.recent.histories for a, b in (pair, pair[::-1]))
        return not lags and any(each.report.heard + 1 < count for each in pair)

    if apart := list(filter(is_apart, trained[1:])):
        remedy = "Restore the links between them. The side with fewer samples then takes the other's weights"
        yield _blame(
            "alarm",
            "forked",
            apart,
            lambda who: f"The run has forked, with {who} apart from {trained[0].name}. {remedy}.",
        )


def _silence(names: list[str]) -> Iterator[Verdict]:
    if names := sorted(names):
        remedy = "Its process may be frozen, or its machine off or cut off"
        yield Verdict("warning", "silent", f"No answer from {_listed(names)}. {remedy}.", tuple(names))


def _stall(peers: list[WatchedPeer], epoch_is_full: bool) -> Iterator[Verdict]:
    if missing := [str(each.stage) for each in stages_of(peer.progress for peer in peers) if not each.replicas]:
        yield Verdict(
            "alarm", "stalled", f"The run is stalled: no peer has stage {_listed(missing)}. Start one for it."
        )
    if not (peers := [peer for peer in peers if peer.progress.occupation != "paused"]):
        return
    age, idle = min(peer.recent.epoch_age for peer in peers), min(peer.recent.idle_seconds for peer in peers)
    usual = max(max(peer.recent.epoch_seconds, peer.recent.batch_seconds) for peer in peers)
    patience = max(STALL_SECONDS if usual else _FIRST_BATCH_SECONDS, _TIMES_THE_USUAL * usual)
    stuck = [peer for peer in peers if _is_stuck(peer)]
    if age > patience and (epoch_is_full or idle > patience):
        stall = f"The run is stalled: no epoch has ended for {duration(age)}."
        if stuck:
            yield _blame("alarm", "stalled", stuck, lambda who: f"{stall} See what the program does on {who}.")
        is_starved = any(peer.report.queue and not peer.report.queue.at_workers for peer in peers)
        yield Verdict(
            "alarm", "stalled", f"{stall} {'Start workers.' if is_starved else 'Read the logs of its peers.'}"
        )
    if stuck and len(stuck) < sum(peer.is_at_work for peer in peers):  # All may evaluate at once.
        remedy = "Check its loader, or put long work such as an evaluation into opt.paused()"
        seconds = duration(max(peer.recent.batch_age for peer in stuck))
        yield _blame("warning", "stuck", stuck, lambda who: f"No step from {who} for {seconds}. {remedy}.")


def _is_stuck(peer: WatchedPeer) -> bool:
    recent = peer.recent
    patience = (
        max(_STUCK_SECONDS, _TIMES_THE_USUAL * recent.batch_seconds) if recent.batch_seconds else _FIRST_BATCH_SECONDS
    )
    return peer.is_at_work and recent.batch_age > patience


def _damage(peers: list[WatchedPeer]) -> Iterator[Verdict]:
    if left_out := [peer for peer in peers if peer.recent.fault]:
        fault = left_out[0].recent.fault
        alike = [peer for peer in left_out if peer.recent.fault is fault]
        yield _blame(
            "warning", "left out", alike, lambda who: f"Left out: {who}, since {fault.description}. Its log says more."
        )
    if damaged := [peer for peer in peers if peer.recent.weights is Weights.DAMAGED]:
        remedy = "Look for code that changes weights, rates or the optimizer's state there alone"
        yield _blame(
            "warning", "damaged", damaged, lambda who: f"The weights of {who} differ from the others'. {remedy}."
        )


def _pace(peers: list[WatchedPeer]) -> Iterator[Verdict]:
    if len(peers) < 2:
        return
    if (thin := thin_end(peers)) and (cost := cost_of(thin, peers)) >= _MUCH_WAITING:
        text = (
            f"is thin, and costs the others {cost:.0%} of their time. Give it a faster one, or let the run send less."
        )
        yield _blame("warning", "thin link", [thin], lambda who: f"The link of {who} {text}")
    quickest, *others = sorted(peers, key=lambda peer: peer.shares.waiting)
    waiting = statistics.median(peer.shares.waiting for peer in others)
    is_awaited = waiting >= _MUCH_WAITING and quickest.shares.waiting < waiting / 3 and quickest.shares.computing > 0.5
    if is_awaited and _takes_longer(quickest, others):
        text = f"is slow, and the others wait {waiting:.0%} of the time. Give it smaller batches, or check its machine."
        yield _blame("warning", "slow", [quickest], lambda who: f"{who} {text}")
    paces = {peer: peer.speed / peer.recent.usual_speed for peer in peers if peer.recent.usual_speed}
    slowest, *rest = sorted(paces, key=paces.__getitem__) or [quickest]
    if rest and paces[slowest] < _SLOWDOWN * min(statistics.median(paces[peer] for peer in rest), 1):
        text = f"is slow, at {paces[slowest]:.0%} of its usual speed. Check its machine and its loader."
        yield _blame("warning", "slow", [slowest], lambda who: f"{who} {text}")
    if (sending := statistics.median(peer.shares.sending for peer in peers)) > _MUCH_SENDING:
        remedy = 'Raise target_batch_size, or pass strategy="auto"'
        yield Verdict("warning", "sending", f"The peers spend {sending:.0%} of their time sending. {remedy}.")


def _takes_longer(peer: WatchedPeer, others: list[WatchedPeer]) -> bool:
    """Or it is awaited only because an epoch's batches do not divide evenly."""
    speed = statistics.median(other.speed for other in others)
    seconds = statistics.median(other.recent.batch_seconds for other in others)
    return _MUCH_LONGER * peer.speed < speed or peer.recent.batch_seconds > _MUCH_LONGER * seconds


def _exposure(peers: list[WatchedPeer], saves: list[SaveView], now: float) -> Iterator[Verdict]:
    if len(peers) == 1 and not peers[0].progress.place:
        yield _blame(
            "warning", "alone", peers, lambda who: f"{who} trains alone. Check the others' run_id and initial_peers."
        )
    checkpoint = next((save for save in saves if not save.is_export), None)
    unsaved = max(peer.recent.uptime for peer in peers)
    if checkpoint and checkpoint.time is not None:
        unsaved = min(unsaved, now - checkpoint.time)
    if unsaved > CHECKPOINT_SECONDS and (checkpoint.epoch if checkpoint else 0) < peers[0].progress.epoch:
        remedy = "Save now, and call opt.resume(folder) on the peers, or give the monitor --checkpoints"
        yield Verdict("warning", "unsaved", f"No checkpoint has been saved for {duration(unsaved)}. {remedy}.")


def _blame(level: Level, cause: str, peers: Sequence[WatchedPeer], words: Callable[[str], str]) -> Verdict:
    names = sorted(peer.name for peer in peers)
    return Verdict(level, cause, words(_listed(names)), tuple(names))


def _about_checkpoint(saves: list[SaveView]) -> str:
    return next((f"Epoch {save.epoch:,} is saved in {save.place}." for save in saves if not save.is_export), "")


def _listed(names: list[str]) -> str:
    *others, last = names if len(names) <= _MOST_NAMED else [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return f"{', '.join(others)} and {last}" if others else last


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
