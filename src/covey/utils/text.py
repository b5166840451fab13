"""Text for people to read."""


def printable(text: str, limit: int = 2000) -> str:
    """Cut foreign text to `limit` characters, and escape whatever a terminal or a log would act on."""
    if len(text) > limit:
        text = text[:limit] + "..."
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def reason_for(error: Exception) -> str:
    """Why a file could not be used, without the number and the path that an `OSError` adds."""
    return getattr(error, "strerror", None) or str(error)


def describe(error: BaseException) -> str:
    """Name an exception and its message on one line."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
