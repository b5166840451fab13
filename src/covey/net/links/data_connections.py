"""The data connections of one link: one queue, from which each takes a frame whenever it has room."""

import asyncio
import dataclasses
import functools
from collections.abc import Callable

from covey.net.frames import Message, Receipt, WantConnections
from covey.net.links.congestion import Congestion
from covey.net.links.connection_count import MAX_DATA_CONNECTIONS, ConnectionCount, Flow
from covey.net.transport import Channel, Frame, FrameQueue

_RECEIPT_SECONDS = 0.05


@dataclasses.dataclass
class Traffic:
    """Bytes on data connections, of one link or of a whole host. What we send counts once the peer reports it."""

    delivered: int = 0
    arrived: int = 0


class DataConnections:
    """Each end chooses how many it sends on. The end that dialled the link opens them, as that way works."""

    def __init__(
        self,
        tell: Callable[[Message], None],
        dial: Callable[[int], None] | None,
        host_traffic: Traffic,
        fixed_count: int | None,
    ) -> None:
        self.channels: dict[Channel, int] = {}  # With the bytes of each that have been counted.
        self.queue = FrameQueue()
        self.traffic, self.congestion = Traffic(), Congestion()
        self.requested = self.own_gateways = self.their_gateways = 0
        self._tell, self._dial, self._host_traffic, self._fixed_count = tell, dial, host_traffic, fixed_count
        self._loop = asyncio.get_running_loop()
        self._count = ConnectionCount()
        self._receipt_timer: asyncio.TimerHandle | None = None
        # The last receipt and our total then, if data has waited since.
        self._stretch: tuple[Receipt, int] | None = None

    @property
    def count(self) -> int:
        """How many data connections we want to send on."""
        return min((self._fixed_count or self._count.wanted) * self._paths, MAX_DATA_CONNECTIONS)

    @property
    def _paths(self) -> int:
        return 1 + max(self.own_gateways, self.their_gateways)

    def send(self, frame: Frame) -> None:
        self.queue.append(frame)
        self._feed()

    def request(self, count: int) -> None:
        """See to it that `count` data connections are opened. One that fails is not tried again."""
        count = min(count, MAX_DATA_CONNECTIONS)
        if count > self.requested:
            missing, self.requested = count - max(self.requested, len(self.channels)), count
            if self._dial:
                for number in range(count - missing, count):
                    self._dial(number)
            elif missing > 0:
                self._tell(WantConnections(count))

    def add(self, channel: Channel) -> None:
        self.channels[channel] = channel.bytes_received
        if self.queue:
            self._feed()

    def close(self) -> None:
        self.queue.clear()
        for channel in self.channels:
            channel.close()
        if self._receipt_timer:
            self._receipt_timer.cancel()

    def note_data(self, channel: Channel) -> None:
        """Count what has arrived on a data connection, parts of frames included, and soon tell the sender."""
        fresh = channel.bytes_received - self.channels[channel]
        self.channels[channel] += fresh
        self.traffic.arrived += fresh
        self._host_traffic.arrived += fresh
        if fresh and not self._receipt_timer:
            self._receipt_timer = self._loop.call_later(_RECEIPT_SECONDS, self._send_receipt)

    def on_receipt(self, receipt: Receipt, round_trip: float) -> None:
        fresh = max(receipt.on_link - self.traffic.delivered, 0)
        self.traffic.delivered += fresh
        self._host_traffic.delivered += fresh
        usual_delay = round_trip + 2 * _RECEIPT_SECONDS
        self.congestion.note_receipt(self._loop.time(), fresh, usual_delay, has_queued=bool(self._stretch))
        if self._stretch and receipt.time > self._stretch[0].time:
            last, delivered = self._stretch
            flow = Flow(
                receipt.time - last.time, fresh, self._host_traffic.delivered - delivered, receipt.in_all - last.in_all
            )
            self._count.observe(flow, open_count=len(self.channels) // self._paths, round_trip=round_trip)
            self._feed()
        self._stretch = (receipt, self._host_traffic.delivered) if self.queue else None

    def _send_receipt(self) -> None:
        self._receipt_timer = None
        self._tell(Receipt(self._loop.time(), self.traffic.arrived, self._host_traffic.arrived))

    def _feed(self) -> None:
        self.request(self.count)
        for index, channel in zip(range(self.count), self.channels, strict=False):
            channel.pull(functools.partial(self._take, index))

    def _take(self, index: int) -> Frame | None:
        if not self.queue:
            self._stretch = None
        if not self.queue or index >= self.count:
            return None
        frame = self.queue.popleft()
        self.congestion.note_frame(
            self._loop.time(), len(frame.header) + (frame.payload.nbytes if frame.payload else 0)
        )
        return frame
