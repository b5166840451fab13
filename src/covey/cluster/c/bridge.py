"""What library.c calls: it turns addresses into arguments, and exceptions into statuses."""

import threading

from covey.cluster.c import functions
from covey.cluster.c.backend import Backend
from covey.cluster.c.declarations import ffi, lib
from covey.cluster.c.errors import HandleError, InUseError
from covey.cluster.c.handles import handles
from covey.errors import ClusterError, RankError, RankMismatchError
from covey.utils.text import describe, printable

_MESSAGE_BYTES = 1900  # With the function's name, that fits the library's buffer.
_STATUSES: dict[type[Exception], int] = {  # The first that fits.
    HandleError: lib.COVEY_ERROR_HANDLE,
    InUseError: lib.COVEY_ERROR_IN_USE,
    RankError: lib.COVEY_ERROR_RANK,
    RankMismatchError: lib.COVEY_ERROR_MISMATCH,
    ClusterError: lib.COVEY_ERROR_ORDER,
    ValueError: lib.COVEY_ERROR_ARGUMENT,
}


def call(version: int, name: str, arguments_address: int) -> tuple[int, str]:
    """Run a function of the header on an array of pointers to its arguments. Return its status and message."""
    if version != lib.COVEY_INTERFACE_VERSION:
        return lib.COVEY_ERROR_PYTHON, "the library is from another version of covey; run python -m covey.cluster.c"
    pointers, types = ffi.cast("void **", arguments_address), ffi.typeof(getattr(lib, name)).args
    try:
        arguments = [ffi.cast(ffi.getctype(kind, "*"), pointers[place])[0] for place, kind in enumerate(types)]
        with handles.lock:
            getattr(functions, name)(*arguments)
    except Exception as error:
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
        message = printable(str(error) if status else describe(error))
        return status or lib.COVEY_ERROR_OTHER, message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    return lib.COVEY_OK, ""


def stop() -> None:
    """The program is exiting, perhaps in the middle of an exchange."""
    thread = threading.Thread(target=_end_exchanges)  # The exiting one has already lost torch's thread-local objects.
    thread.start()
    thread.join()


def _end_exchanges() -> None:
    with handles.lock:
        backends = handles.all(Backend)
        for backend in backends:
            backend.abort("the process is exiting")
        handles.lock.wait_for(lambda: not any(backend.is_busy for backend in backends))
        for backend in backends:
            backend.close()
