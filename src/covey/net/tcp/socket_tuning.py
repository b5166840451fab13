"""Socket options for a connection that carries bulk data. Where the system lacks one, the data flows without it."""

import contextlib
import socket
import struct
import sys

_LEAST_UNSENT_BYTES = 1 << 17
_SHORT_PATH_MICROSECONDS = 2000
_MIN_RTT = struct.Struct("=148xI")  # `tcpi_min_rtt` in Linux's `struct tcp_info`.


class BulkTuning:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._unsent_limit = 0
        self._may_use_bbr = True
        self._low_water_mark = 1

    def before_sending(self, nbytes: int) -> None:
        with contextlib.suppress(OSError, struct.error):
            self._limit_unsent(max(1 << nbytes.bit_length(), _LEAST_UNSENT_BYTES))
            if self._may_use_bbr:
                self._avoid_bbr_on_a_short_path()

    def wake_for(self, nbytes: int) -> bool:
        """Let the socket count as readable only once it has this much. Return whether that is more than a byte.

        Only Linux is known to widen its window to match.
        """
        if nbytes != self._low_water_mark and sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)
                self._low_water_mark = nbytes
        return self._low_water_mark > 1

    def _limit_unsent(self, nbytes: int) -> None:
        """The kernel would hoard megabytes that another connection could carry sooner. About two frames keep it fed."""
        if hasattr(socket, "TCP_NOTSENT_LOWAT") and not nbytes <= self._unsent_limit <= 2 * nbytes:
            self._unsent_limit = nbytes
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, nbytes)

    def _avoid_bbr_on_a_short_path(self) -> None:
        """BBR sizes its window by the least round trip. On a LAN any queue dwarfs that, and some flows starve.

        A round ends with its slowest flow. On a long path BBR is the better choice, so there it stays.
        """
        if sys.platform != "linux":
            self._may_use_bbr = False
            return
        get, level = self._socket.getsockopt, socket.IPPROTO_TCP
        if not get(level, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            self._may_use_bbr = False
        elif _MIN_RTT.unpack(get(level, socket.TCP_INFO, _MIN_RTT.size))[0] < _SHORT_PATH_MICROSECONDS:
            self._may_use_bbr = False
            try:
                self._socket.setsockopt(level, socket.TCP_CONGESTION, b"cubic")
            except OSError:  # Reno is the one algorithm that every user may choose.
                self._socket.setsockopt(level, socket.TCP_CONGESTION, b"reno")
