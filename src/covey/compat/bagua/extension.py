"""Bagua's interface for algorithms, and the adapter through which covey's engine runs one."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from covey import cluster
from covey.cluster.comm.copies import LeftOutOfCopies
from covey.compat.bagua.bucket import BaguaBucket
from covey.compat.bagua.tensors import (
    Registration,
    bagua_ensure_grad,
    bagua_mark_communication_ready,
    ensure_bagua_tensor,
    registration_of,
)


class AlgorithmImpl(LeftOutOfCopies):
    """As it stands, this puts gradients in buckets during backward, and waits for the buckets at its end."""

    def __init__(self, process_group: cluster.ProcessGroup) -> None:
        self.process_group = process_group

    def need_reset(self) -> bool:
        return False

    def init_tensors(self, bagua_ddp: Any) -> list[Tensor]:
        parameters, model = dict(bagua_ddp.bagua_build_params()), bagua_ddp.bagua_module_name
        self._communication_tensor_names = set(parameters)
        return [
            ensure_bagua_tensor(bagua_ensure_grad(parameter), name, model, _gradient_of, _set_gradient)
            for name, parameter in reversed(parameters.items())
        ]

    def tensors_to_buckets(self, tensors: list[list[Tensor]], do_flatten: bool) -> list[BaguaBucket]:
        return [BaguaBucket(members, str(number), do_flatten) for number, members in enumerate(tensors)]

    def init_operations(self, bagua_ddp: Any, bucket: BaguaBucket) -> None:
        """Append what is to run on a bucket each time that it is full."""

    def init_forward_pre_hook(self, bagua_ddp: Any) -> Callable[[Any], None]:
        return lambda inputs: None

    def init_backward_hook(self, bagua_ddp: Any) -> Callable[[str, Tensor], None]:
        def mark_ready(name: str, parameter: Tensor) -> None:
            if name in self._communication_tensor_names:
                bagua_mark_communication_ready(parameter)

        return mark_ready

    def init_post_backward_hook(self, bagua_ddp: Any) -> Callable[[], None]:
        return lambda: bagua_ddp._bagua_backend.wait_pending_comm_ops()

    def init_post_optimizer_step_hook(self, bagua_ddp: Any) -> Callable[[Optimizer], None]:
        return lambda optimizer: None


class EitherAlgorithm(cluster.Algorithm):
    """Settings whose `reify` may follow Bagua's interface or covey's."""

    def __init__(self, settings: cluster.Algorithm) -> None:
        self._settings = settings

    def reify(self, process_group: cluster.ProcessGroup) -> cluster.AlgorithmImpl:
        algorithm: object = self._settings.reify(process_group)
        if isinstance(algorithm, AlgorithmImpl):
            return Adapter(process_group, algorithm)
        if not isinstance(algorithm, cluster.AlgorithmImpl):
            raise TypeError(f"{type(self._settings).__name__}.reify must return an AlgorithmImpl, not {algorithm!r}")
        return algorithm

    def __repr__(self) -> str:
        """The ranks compare this, and Bagua lets the settings of a user's algorithm differ among them."""
        kind = type(self._settings)
        return repr(self._settings) if kind.__module__.startswith("covey.") else kind.__name__


class Adapter(cluster.AlgorithmImpl):
    """It asks for a hook anew at each use, as Bagua does, since algorithms choose theirs by their present state."""

    def __init__(self, group: cluster.ProcessGroup, theirs: AlgorithmImpl) -> None:
        super().__init__(group)
        self.theirs = theirs
        self.buckets: list[BaguaBucket] = []

    def check(self, engine: Any) -> None:
        self._engine = engine

    def init_tensors(self, engine: Any) -> list[cluster.BucketTensor]:
        return [registration_of(tensor) for tensor in self.theirs.init_tensors(engine)]

    def tensors_to_buckets(
        self, tensors: Sequence[Sequence[cluster.BucketTensor]], do_flatten: bool
    ) -> list[cluster.Bucket]:
        owners = [[cast(Registration, member).owner for member in members] for members in tensors]
        self.buckets[:] = self.theirs.tensors_to_buckets(owners, do_flatten)
        return [bucket.backend_bucket for bucket in self.buckets]

    def init_operations(self, engine: Any, bucket: cluster.Bucket) -> None:
        self.theirs.init_operations(engine, next(b for b in self.buckets if b.backend_bucket is bucket))

    def init_forward_pre_hook(self, engine: Any) -> Callable[[Any], None]:
        return lambda inputs: self.theirs.init_forward_pre_hook(engine)(inputs)

    def init_backward_hook(self, engine: Any) -> Callable[[str, Tensor], None]:
        """Bagua's parameters always have a gradient, even when they are unused."""
        return lambda name, parameter: self.theirs.init_backward_hook(engine)(name, bagua_ensure_grad(parameter))

    def init_post_backward_hook(self, engine: Any) -> Callable[[], None]:
        return lambda: self.theirs.init_post_backward_hook(engine)()

    def init_post_optimizer_step_hook(self, engine: Any) -> Callable[[Optimizer], None]:
        return lambda optimizer: self.theirs.init_post_optimizer_step_hook(engine)(optimizer)

    def need_reset(self) -> bool:
        self._engine.count_step()
        return self.theirs.need_reset()


def _gradient_of(parameter: Tensor) -> Tensor | None:
    return parameter.grad


def _set_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter.grad = gradient
