"""A node's validators, applied to records as they travel."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from covey.dht.routing import ID_BYTES
from covey.dht.storage import Record
from covey.dht.validators.base import NO_SUBKEY, CompositeValidator, DHTRecord, RecordValidatorBase, check_validators
from covey.dht.validators.signatures import Ed25519SignatureValidator
from covey.errors import LimitError, ProtocolError
from covey.net import Identity
from covey.utils.serialization import pack, unpack

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Guard:
    """Signs, checks and strips records. A record on which a validator raises is invalid."""

    def __init__(self, identity: Identity) -> None:
        self.revision = 0  # Rises when validators are added.
        self._own = Ed25519SignatureValidator(identity)
        self._validator: RecordValidatorBase = self._own
        self._has_warned = False

    def add(self, validators: Iterable[RecordValidatorBase]) -> None:
        if validators := check_validators(validators):
            self._validator = CompositeValidator([self._validator, *validators])
            self.revision += 1

    def protects(self, subkey: bytes | None) -> bool:
        return subkey is not None and bool(self._ask(self._validator.protects, subkey))

    def ignores(self, record: Record) -> bool:
        """Whether no validator has a say, as for most records."""
        return not self.revision and (record.subkey is None or not self._own.protects(record.subkey))

    def accepts(self, key: int, record: Record) -> bool:
        if self.ignores(record):
            return True
        return _is_canonical(record.subkey) and bool(self._ask(self._validator.validate, _view(key, record)))

    def sign(self, key: int, record: Record) -> Record | None:
        """What to publish for a record that we write, or None if it is invalid."""
        signed = self._rewrite(self._validator.sign_value, key, record)
        return signed if signed and self.accepts(key, signed) else None

    def strip(self, key: int, record: Record) -> Record | None:
        return self._rewrite(self._validator.strip_value, key, record)

    def _rewrite(self, method: Callable[[DHTRecord], bytes], key: int, record: Record) -> Record | None:
        if self.ignores(record):
            return record
        value = self._ask(method, _view(key, record))
        if not isinstance(value, bytes):
            return None
        return Record(record.subkey, value, record.version, record.lifetime, record.remaining)

    def _ask(self, method: Callable[[T], object], argument: T) -> object:
        try:
            return method(argument)
        except Exception:
            level = logging.DEBUG if self._has_warned else logging.WARNING  # Any peer can make it raise again.
            logger.log(level, "A record validator raised, so its record counts as invalid", exc_info=True)
            self._has_warned = True
            return None


def _view(key: int, record: Record) -> DHTRecord:
    subkey = NO_SUBKEY if record.subkey is None else record.subkey
    return DHTRecord(key.to_bytes(ID_BYTES), subkey, record.value, record.version, record.lifetime)


def _is_canonical(subkey: bytes | None) -> bool:
    """Validators see bytes and readers see values, so a subkey must have only one encoding."""
    try:
        return subkey is None or (subkey != NO_SUBKEY and pack(unpack(subkey)) == subkey)
    except (ProtocolError, LimitError):
        return False
