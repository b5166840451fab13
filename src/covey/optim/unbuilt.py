"""Arguments of Hivemind's other modes, which must not be ignored in silence."""

from collections.abc import Sized


def refuse_unbuilt(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False and not (isinstance(value, Sized) and len(value) == 0):
            raise NotImplementedError(f"{name} is not built yet: covey trains only in the default, synchronous mode")
