"""Checks of the numbers that callers pass."""

import math
import numbers


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def check_amount(name: str, value: object, *, allow_zero: bool = True) -> float:
    """Return `value` as a float if it is finite and not negative."""
    amount = float(value) if hasattr(value, "__float__") else math.nan
    if not math.isfinite(amount) or amount < 0 or (amount == 0 and not allow_zero):
        kind = "finite and not negative" if allow_zero else "finite and positive"
        raise ValueError(f"{name} must be a number that is {kind}, not {value!r}")
    return amount


def check_timeout(name: str, value: object) -> float | None:
    """Return a positive number of seconds, or None for no limit."""
    return None if value is None or value == math.inf else check_amount(name, value, allow_zero=False)


def check_fraction(name: str, value: object) -> float:
    if (amount := check_amount(name, value)) > 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return amount
