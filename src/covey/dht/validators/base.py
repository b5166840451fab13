"""The interface of record validators, and how several act as one."""

import abc
import dataclasses
from collections.abc import Iterable

from covey.utils.serialization import pack

NO_SUBKEY = pack(None)


@dataclasses.dataclass(frozen=True, slots=True)
class DHTRecord:
    """A record as validators see it: the key hashed, the subkey and the value packed."""

    key: bytes
    subkey: bytes  # `NO_SUBKEY` for a plain value.
    value: bytes
    expiration_time: float
    lifetime: float = 0.0  # Seconds from writing to expiration.

    def with_value(self, value: bytes) -> "DHTRecord":
        return DHTRecord(self.key, self.subkey, value, self.expiration_time, self.lifetime)


class RecordValidatorBase(abc.ABC):
    """Decides which records a node stores and returns. A subclass must define `validate`.

    A node checks what it writes, what others send it, and each reply that it fetches. A record on which a validator
    raises is invalid. The methods run on the node's event loop, so they must not block.
    """

    @abc.abstractmethod
    def validate(self, record: DHTRecord) -> bool:
        """Whether to accept a record. Its value still has what `sign_value` added."""

    def sign_value(self, record: DHTRecord) -> bytes:
        """The value to publish, for a record that this node writes."""
        return record.value

    def strip_value(self, record: DHTRecord) -> bytes:
        """Undo `sign_value`, for a valid record."""
        return record.value

    @property
    def priority(self) -> int:
        """A higher priority signs later, and checks and strips sooner."""
        return 0

    def merge_with(self, other: "RecordValidatorBase") -> bool:
        """Take over the work of `other` and return True, or leave it to act by itself."""
        return False

    def protects(self, subkey: bytes) -> bool:
        """Whether only an owner can write under this packed subkey. Nodes then refuse replays and displacement."""
        return False


class CompositeValidator(RecordValidatorBase):
    """Combines validators as a node does: it first tries to merge them, and then all of them must accept.

    They sign in ascending order of priority, and check and strip in descending order. So each sees the value as it was
    when that validator signed it.
    """

    def __init__(self, validators: Iterable[RecordValidatorBase] = ()) -> None:
        self._members: list[RecordValidatorBase] = []
        self.extend(validators)

    def extend(self, validators: Iterable[RecordValidatorBase]) -> None:
        for new in check_validators(validators):
            if isinstance(new, CompositeValidator):
                self.extend(new._members)
            elif not any(member is new or member.merge_with(new) for member in self._members):
                self._members = sorted([*self._members, new], key=lambda member: member.priority)

    def validate(self, record: DHTRecord) -> bool:
        for member in reversed(self._members):
            if not member.validate(record):
                return False
            record = record.with_value(member.strip_value(record))
        return True

    def sign_value(self, record: DHTRecord) -> bytes:
        for member in self._members:
            record = record.with_value(member.sign_value(record))
        return record.value

    def strip_value(self, record: DHTRecord) -> bytes:
        for member in reversed(self._members):
            record = record.with_value(member.strip_value(record))
        return record.value

    def protects(self, subkey: bytes) -> bool:
        return any(member.protects(subkey) for member in self._members)


def check_validators(validators: Iterable[RecordValidatorBase]) -> list[RecordValidatorBase]:
    validators = list(validators)
    for validator in validators:
        if not isinstance(validator, RecordValidatorBase):
            raise TypeError(f"a record validator must be an instance of RecordValidatorBase, not {validator!r}")
    return validators
