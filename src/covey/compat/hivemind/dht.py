"""The DHT, whose connections can also carry users' own calls."""

from covey.compat.hivemind.node import BackgroundNode
from covey.compat.hivemind.p2p import P2P


class DHT(BackgroundNode):
    async def replicate_p2p(self) -> P2P:
        return await P2P.replicate(self)
