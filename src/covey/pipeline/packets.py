"""What passes between the stages: nested values with tensors in them, and word of batches that have failed."""

import enum
import itertools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import torch

from covey.compression import CompressionBase, CompressionInfo, SerializedTensor, TensorRole
from covey.errors import LimitError, ProtocolError
from covey.moe.wire import MOST_ANSWER_BYTES, Form, decode_tensor, encode_tensors, forms_of
from covey.net.frames import Count, Message
from covey.tensors.nested import find_unplain, flatten, unflatten
from covey.tensors.norms import all_finite
from covey.tensors.transfer import to_device
from covey.utils.serialization import pack, unpack


class Way(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    RESULT = 2  # From the last stage to the origin of a batch that is being evaluated.


class Header(Message):
    """Its tensors' bytes follow it. One without a `tree` only says that the microbatch does not count."""

    way: Way
    index: Count
    samples: Count = 0
    tree: bytes | None = None
    forms: Sequence[Form] = ()
    differentiable: Sequence[Count] = ()  # The tensors whose gradients the sender needs.
    loss: float = 0.0
    error: Annotated[str, msgspec.Meta(max_length=2000)] | None = None


class Packet(NamedTuple):
    header: Header
    tensors: Sequence[SerializedTensor] = ()


def packed(header: Header, value: Any, codec: CompressionBase | None) -> tuple[Packet, list[torch.Tensor]]:
    """Also return the tensors that need gradients. Only those and gradients take the codec, so masks stay exact."""
    if culprit := find_unplain(value, "its output"):
        raise TypeError(f"{culprit}; only dense tensors, numbers and text, in tuples, lists and dicts, can travel")
    tensors: list[torch.Tensor] = []
    tree = pack(flatten(value, tensors))
    places = [place for place, tensor in enumerate(tensors) if tensor.requires_grad]
    if sum(tensor.nbytes for tensor in tensors) > MOST_ANSWER_BYTES:
        raise LimitError("what passes between two stages for one batch can take at most 4 GiB")
    learned = [tensor for tensor in tensors if tensor.requires_grad or header.way is Way.BACKWARD]
    if not all_finite(learned) and any(tensor.isnan().any() for tensor in learned):  # A mask may hold infinity.
        raise FloatingPointError(f"its {'gradient' if header.way is Way.BACKWARD else 'output'} holds NaN")
    role = TensorRole.GRADIENT if header.way is Way.BACKWARD else TensorRole.ACTIVATION

    def number_for(place: int, tensor: torch.Tensor) -> int:
        if codec is None or not (tensor.requires_grad or header.way is Way.BACKWARD):
            return 0
        return codec.resolve(CompressionInfo.from_tensor(tensor, place, role)).compression_type

    encoded = encode_tensors(tensors, list(itertools.starmap(number_for, enumerate(tensors))))
    header = msgspec.structs.replace(header, tree=tree, forms=forms_of(encoded), differentiable=places)
    return Packet(header, encoded), [tensors[place] for place in places]


def unpacked(packet: Packet, device: torch.device) -> tuple[Any, list[torch.Tensor]]:
    """Also return the leaves in which backward leaves the gradients that the sender needs."""
    tensors, leaves = [to_device(decode_tensor(tensor), device) for tensor in packet.tensors], []
    try:
        for place in packet.header.differentiable:
            leaves.append(tensors[place].requires_grad_())
            tensors[place] = leaves[-1].clone()  # A stage may change its input in place, which a leaf forbids.
        return unflatten(unpack(packet.header.tree or b""), tensors), leaves
    except (ValueError, TypeError, LookupError) as error:
        raise ProtocolError(f"a microbatch is malformed: {error}") from None
