"""An averaging round through a proxy that changes or replays one of its chunks."""

import asyncio
import contextlib
import struct

import pytest
import torch

from covey import DHT
from covey.errors import AveragingError
from covey.net.tcp.secure import PREAMBLE, TAG_BYTES
from tests.averaging.helpers import PATIENCE, assert_agree_on, averager, begin, mean_of, randn, step_all

HANDSHAKE_MESSAGES = {"inputs": 2, "results": 1}


class Meddler:
    """Passes whole frames between a client and the owner of all chunks, and meddles once, with the first chunk."""

    def __init__(self, direction, change):
        self.target, self.pending = None, {direction: change}

    async def relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(self.target.host, self.target.port)
        await asyncio.gather(self._pump(reader, far_writer, "inputs"), self._pump(far_reader, writer, "results"))

    async def _pump(self, reader, writer, direction):
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError), contextlib.closing(writer):
            writer.write(await reader.readexactly(PREAMBLE.size))
            for _ in range(HANDSHAKE_MESSAGES[direction]):
                length = await reader.readexactly(2)
                writer.write(length + await reader.readexactly(int.from_bytes(length)))
            while True:
                header, payload = struct.unpack("!II", lengths := await reader.readexactly(8))
                frame = lengths + await reader.readexactly(header + TAG_BYTES + (payload and payload + TAG_BYTES))
                writer.write(self.pending.pop(direction, bytes)(frame) if payload else frame)
                await writer.drain()


def change_a_value(frame):
    return frame[:-100] + bytes([frame[-100] ^ 1]) + frame[-99:]


def replay(frame):
    return frame * 2


@pytest.mark.parametrize("change", [change_a_value, replay])
@pytest.mark.parametrize("direction", ["inputs", "results"])
@pytest.mark.parametrize("on_workers", [False, True])
async def test_the_link_ends_and_nothing_wrong_is_applied(request, bench, direction, change, on_workers):
    if on_workers:
        request.getfixturevalue("bulk_workers")
    meddler = Meddler(direction, change)
    address = await bench.server(meddler.relay)
    inputs = [randn(1 << 20, seed=seed) for seed in range(2)]
    tensors, mean = [tensor.clone() for tensor in inputs], mean_of(inputs)

    def average():
        with contextlib.ExitStack() as stack:
            owner = stack.enter_context(DHT(start=True, parallel_streams=1))
            [meddler.target] = owner.get_visible_maddrs()
            client = stack.enter_context(DHT(address, start=True, client_mode=True, parallel_streams=1))
            dhts, victim = [owner, client], ["inputs", "results"].index(direction)
            peers = [
                averager(dht, [tensor], target_group_size=2, min_group_size=2, client_mode=dht.client_mode)
                for dht, tensor in zip(dhts, tensors, strict=True)
            ]
            link = dhts[victim].node.host.link_to(dhts[1 - victim].peer_id)

            for index, step in enumerate(begin(peers, allow_retries=False)):
                try:
                    step.result(PATIENCE)
                except AveragingError:
                    assert torch.equal(tensors[index], inputs[index])
                else:  # The owner may have had all inputs by then.
                    assert (direction, index) == ("results", 0)
                    assert_agree_on(mean, tensors[:1])
            assert "changed on the way" in str(link.error)

            expected = mean_of(tensors)
            step_all(peers)
            assert_agree_on(expected, tensors)

    await asyncio.to_thread(average)
