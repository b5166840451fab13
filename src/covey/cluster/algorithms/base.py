"""The interface of an algorithm, and the registry of their names."""

import abc
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from covey.cluster.buckets.bucket import Bucket, BucketTensor
from covey.cluster.comm.copies import LeftOutOfCopies
from covey.cluster.comm.groups import ProcessGroup
from covey.cluster.options import Options


class EngineView(Protocol):
    """What an algorithm may use of the engine that runs it."""

    module: torch.nn.Module
    parameters: dict[str, torch.nn.Parameter]
    optimizers: list[torch.optim.Optimizer]
    buckets: list[Bucket]
    options: Options
    device: torch.device
    steps: int

    def wait(self) -> None:
        """Wait for the buckets whose tensors have been marked ready."""

    def drop_unused_gradients(self) -> None:
        """Collective. A parameter that had no gradient on any rank has none again."""

    def share_buffers(self) -> None:
        """Collective. Give all ranks the first one's buffers, unless the options say not to."""


class Algorithm(abc.ABC):
    """The settings of an algorithm. One object may serve several models, and the ranks compare its `repr`."""

    @abc.abstractmethod
    def reify(self, process_group: ProcessGroup) -> "AlgorithmImpl":
        """Make the algorithm for one model, which has this group to itself."""

    @staticmethod
    def init(name: str, **kwargs: Any) -> "Algorithm":
        return GlobalAlgorithmRegistry.get(name)(**kwargs)

    def __repr__(self) -> str:
        """The ranks compare this."""
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if isinstance(value, int | float | str))
        return f"{type(self).__name__}({', '.join(settings)})"


def as_algorithm(algorithm: object) -> Algorithm:
    if isinstance(algorithm, str):
        make = GlobalAlgorithmRegistry.get(algorithm)
        if needed := [name for name, given in inspect.signature(make).parameters.items() if _is_required(given)]:
            example = f"{getattr(make, '__name__', 'Algorithm')}({', '.join(needed)})"
            raise TypeError(f"{algorithm!r} needs arguments, so pass algorithm={example} in place of its name")
        algorithm = make()
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"algorithm must be an instance of Algorithm, or the name of one, not {algorithm!r}")
    return algorithm


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


class AlgorithmImpl(LeftOutOfCopies):
    """An algorithm at work on one model. It has `process_group` to itself.

    By default it puts the gradients in buckets during the backward pass, and waits for the buckets at its end. A
    subclass overrides what differs. Hooks run only outside `no_sync`, and without gradients. The engine that the
    methods get has `module`, `parameters`, `optimizers`, `buckets` and `steps`.
    """

    is_tunable = False
    """Whether autotune may make the buckets anew and change `hierarchical`, at no cost but rounding."""
    keeps_ranks_equal = False
    """Whether all ranks step on one gradient, and the algorithm keeps no copy of the weights."""
    allows_join = False
    """Whether a rank that takes no steps may send zeros as its gradients, and catch up by copying another's state."""
    average = True
    """Whether it takes the ranks' mean, and not their sum."""
    hierarchical = False

    def __init__(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group

    def check(self, engine: EngineView) -> None:
        """Raise if the model, its optimizers or the options do not suit. It is asked again before each reset."""

    def init_tensors(self, engine: EngineView) -> list[BucketTensor]:
        """Return what travels, in the order in which it is likely to be ready: by default, gradients, last first."""
        return [BucketTensor.gradient_of(name, parameter) for name, parameter in reversed(engine.parameters.items())]

    def tensors_to_buckets(self, tensors: Sequence[Sequence[BucketTensor]], do_flatten: bool) -> list[Bucket]:
        """Make buckets from the proposed groups of tensors, or from other groups."""
        group = self.process_group
        owners = len(group.nodes if self.hierarchical else group.ranks)
        return [Bucket(members, str(number), do_flatten, owners) for number, members in enumerate(tensors)]

    def init_operations(self, engine: EngineView, bucket: Bucket) -> None:
        """Append what is to run on a bucket each time that it is full."""

    def init_forward_pre_hook(self, engine: EngineView) -> Callable[[Any], None]:
        """Return a function that gets the inputs of a step's first forward pass."""
        return lambda inputs: None

    def init_backward_hook(self, engine: EngineView) -> Callable[[str, torch.Tensor], None]:
        """Return a function that gets each parameter's name and the parameter, once its gradient is whole.

        Unused parameters come last, perhaps without a gradient. By default the function calls `mark_ready`.
        """
        tensors = {member.name: member for bucket in engine.buckets for member in bucket.tensors}
        return lambda name, parameter: tensors[name].mark_ready()

    def init_post_backward_hook(self, engine: EngineView) -> Callable[[], None]:
        """Return a function for the end of the backward pass.

        By default it calls the engine's `wait`, `drop_unused_gradients` and `share_buffers`.
        """

        def finish_exchange() -> None:
            engine.wait()
            engine.drop_unused_gradients()
            engine.share_buffers()

        return finish_exchange

    def init_post_optimizer_step_hook(self, engine: EngineView) -> Callable[[torch.optim.Optimizer], None]:
        """Return a function that gets each optimizer after its step."""
        return lambda optimizer: None

    def need_reset(self) -> bool:
        """Asked before each step in training mode. True, on all ranks at once, repeats the broadcast and the set-up."""
        return False

    def finish(self) -> None:
        """End any work of your own, before a reset or another algorithm. All ranks call it together."""


class Registry:
    """The algorithms' names. `register(name, algorithm)` adds one, and `available_algorithms()` lists them.

    `get(name)` returns the class, or raises a `KeyError` that lists the known names.
    """

    def __init__(self) -> None:
        self._algorithms: dict[str, Callable[..., Algorithm]] = {}
        self.descriptions: dict[str, str] = {}

    def register(self, name: str, algorithm: Callable[..., Algorithm], description: str | None = None) -> None:
        if name in self._algorithms:
            raise ValueError(f"an algorithm named {name!r} is already registered")
        self._algorithms[name] = algorithm
        self.descriptions[name] = description or (inspect.getdoc(algorithm) or "").partition("\n")[0]

    def get(self, name: str) -> Callable[..., Algorithm]:
        if name not in self._algorithms:
            raise KeyError(f"there is no algorithm named {name!r}; choose from {', '.join(self._algorithms)}")
        return self._algorithms[name]

    def available_algorithms(self) -> list[str]:
        return list(self._algorithms)


GlobalAlgorithmRegistry = Registry()
