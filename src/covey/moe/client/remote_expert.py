"""One expert on another machine, as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from covey.dht import DHT, DHTNode
from covey.moe.client.calls import Call, Dispatch, fetch_schemas
from covey.moe.client.passes import Signature, anchor
from covey.moe.client.remote_module import RemoteModule
from covey.moe.client.router import Router
from covey.moe.uids import ExpertInfo, check_uid
from covey.tensors.transfer import to_device


class RemoteExpert(RemoteModule):
    """An expert on another peer, used as a module. Its backward pass also trains the expert.

    If several servers have its UID, it times each, prefers the fastest, tries the others again every 30 s, and fails
    over within the same call. A backward pass that may already have arrived is repeated for its gradients alone, so it
    updates an expert at most once. A call waits for as long as its server answers pings, so a frozen server costs about
    10 s, once.

    Under `torch.autocast`, inputs are cast to the expert's dtype. A deep copy calls the same expert through the same
    DHT, which cannot be pickled.

    Raises:
        TypeError: The arguments of a call have another structure than the expert takes.
        ValueError: They have another shape or dtype.
        RemoteError: The expert raised, or the server refused the request.
        ExpertNotFoundError: No server has the UID.
        UnreachableError: All servers that have it are gone.
    """

    def __init__(self, expert_info: ExpertInfo, dht: DHT) -> None:
        super().__init__(dht)
        self.uid, self.peer_id = check_uid(expert_info.uid), expert_info.peer_id
        self._signature: Signature | None = None

    @property
    def signature(self) -> Signature:
        if self._signature is None:
            schemas = self.dht.run_coroutine(lambda _, node: fetch_schemas(Router.of(node), self.uid, self.peer_id))
            self._signature = Signature(*schemas)
        return self._signature

    @property
    def info(self) -> dict[str, Any]:
        return self.signature.info

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.signature.inputs.flatten((args, kwargs))
        return self.signature.outputs.rebuild(_Pass.apply(anchor(), self, *inputs))  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"uid={self.uid}, peer_id={self.peer_id}"

    def _complete(self, call: Call) -> list[torch.Tensor]:
        call.last_resort = self.peer_id
        self.dht.run_coroutine(lambda _, node: Dispatch(Router.of(node), [call]).run())
        return call.decoded()


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, expert: RemoteExpert, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.expert, ctx.call = expert, expert.signature.forward(expert.uid, inputs)
        ctx.save_for_backward(*inputs)  # The call shares their memory, so autograd must notice if they change.
        # Detached, since autograd would not let the caller change a view in place.
        return tuple(to_device(output.detach(), inputs[0].device) for output in expert._complete(ctx.call))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, signature = ctx.saved_tensors, ctx.expert.signature
        found = signature.for_each_input(ctx.expert._complete(signature.backward(ctx.call, gradients)))
        return None, None, *(None if g is None else to_device(g, x.device) for g, x in zip(found, inputs, strict=True))


def create_remote_experts(infos: Sequence[ExpertInfo | None], dht: DHT) -> list[RemoteExpert | None]:
    return [RemoteExpert(info, dht) if info else None for info in infos]


def get_experts(dht: DHT, uids: Sequence[str], return_future: bool = False) -> Any:
    """Return a `RemoteExpert` for each UID, or None if nobody serves it; or a future of that list."""
    if isinstance(uids, str):
        raise TypeError("uids must be a list of UIDs, not one string")
    checked = list(map(check_uid, uids))

    async def find(_: DHT, node: DHTNode) -> list[RemoteExpert | None]:
        router = Router.of(node)
        servers = await router.servers_of(checked, is_fresh=True)
        best = [router.best(uid, servers[uid]) for uid in checked]
        infos = [ExpertInfo(uid, server) if server else None for uid, server in zip(checked, best, strict=True)]
        return create_remote_experts(infos, dht)

    return dht.run_coroutine(find, return_future=return_future)
