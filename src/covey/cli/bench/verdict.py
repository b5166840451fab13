"""What the benchmark prints."""

from collections.abc import Sequence

from covey.cli.bench.plan import Trial, recommend
from covey.net import PeerID


def show_trial(trial: Trial, exact: Trial) -> None:
    if trial is exact:
        print(f"{'Codec':28}{'Round':>10}{'Speed-up':>10}{'Sent':>12}{'Error':>10}")
    print(
        f"{trial.codec:28}{trial.seconds:8.3f} s{exact.seconds / trial.seconds:9.2f}x"
        f"{trial.report.bytes_sent / 1e6:9.2f} MB{trial.error:10.1e}",
        flush=True,
    )


def show_links(exact: Trial, me: PeerID) -> None:
    print(f"\n{'Machine':28}{'Mbit/s':>10}{'Slice':>10}{'Streams':>12}")
    for id_, member in exact.report.members.items():
        name = f"...{str(id_)[-8:]}" + (" (this one)" if id_ == me else "")
        speed = "-" if member.bandwidth is None else f"{member.bandwidth:,.0f}"
        print(f"{name:28}{speed:>10}{member.share:10.0%}{member.streams or '-':>12}")


def show_recommendation(trials: Sequence[Trial]) -> None:
    exact, best = trials[0], recommend(trials)
    if best is exact:
        print("\nRecommended: no codec, since none makes these rounds clearly faster.")
    else:
        print(f"\nRecommended: covey.{best.codec}(), for rounds {exact.seconds / best.seconds:.1f}x as fast.")
        print("Pass it to an Optimizer as grad_compression, or to an averager as compression.")
