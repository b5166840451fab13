"""Text that people saved, and text for people to read."""

_UNICODE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-8")


def detect_encoding(data: bytes, *others: str) -> str:
    """Name the encoding of a file, or of its start: one of Unicode's, with or without a mark, or one of `others`."""
    import chardet  # It takes a while to load, and most programs read no such file.

    choices = *_UNICODE, *others
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=choices, no_match_encoding=choices[-1])
    return found["encoding"] or "utf-8"  # It names none for a secret that starts as a GIF does.


def decode_text(data: bytes) -> str:
    """As editors and shells save it, also in Windows' Western code page. Raise `ValueError` if it is no text."""
    text = data.decode(detect_encoding(data, "cp1252"), "replace")
    if "\0" in text:
        raise ValueError("it is not plain text")
    return text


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
