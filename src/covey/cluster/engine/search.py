"""The search for the fastest plan of exchange: Optuna proposes, and the best few are then timed again."""

import dataclasses
import statistics
from collections.abc import Callable, Generator, Hashable

from covey.utils.extras import import_extra

_LEAST_EXPONENT = 10
_FINALISTS, _FINAL_ROUNDS = 3, 2


@dataclasses.dataclass(frozen=True)
class Plan:
    bucket_bytes: int
    hierarchical: bool


def search(
    first: Plan, total_bytes: int, may_choose_hierarchy: bool, max_samples: int, effect_of: Callable[[Plan], Hashable]
) -> Generator[Plan, float, Plan]:
    """Yield plans, take the seconds of a step under each, and return the best. Plans of one effect are timed once."""
    optuna = import_extra("optuna", "autotune")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    optuna.logging.set_verbosity(verbosity)

    plans, times = {effect_of(first): first}, {first: [(yield first)]}
    most_exponent = max(total_bytes.bit_length(), _LEAST_EXPONENT)
    for _ in range(max_samples - 1):
        trial = study.ask()
        exponent = trial.suggest_int("log2_bucket_bytes", _LEAST_EXPONENT, most_exponent)
        choices = [False, True] if may_choose_hierarchy else [first.hierarchical]
        proposal = Plan(1 << exponent, trial.suggest_categorical("hierarchical", choices))
        plan = plans.setdefault(effect_of(proposal), proposal)
        if plan not in times:
            times[plan] = [(yield plan)]
        study.tell(trial, times[plan][0])

    # The least of many noisy times is likely to be a lucky one.
    finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
    for plan in finalists * _FINAL_ROUNDS if len(finalists) > 1 else ():
        times[plan].append((yield plan))
    return min(finalists, key=lambda plan: statistics.mean(times[plan]))
