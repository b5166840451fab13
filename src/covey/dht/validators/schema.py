"""Records checked against a pydantic model. pydantic loads only when a model is given."""

import enum
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from covey.dht.routing import DHTID, ID_BYTES
from covey.dht.validators.base import NO_SUBKEY, DHTRecord, RecordValidatorBase
from covey.dht.validators.signatures import names_an_owner
from covey.errors import LimitError, ProtocolError
from covey.utils.extras import import_extra
from covey.utils.serialization import unpack

logger = logging.getLogger(__name__)

Parser = Callable[[Any], Any]  # Returns the value as its field would hold it, or raises `ValueError`.


def _require_owner(value: object) -> bytes:
    if not isinstance(value, bytes) or not names_an_owner(value):
        raise ValueError("it must be bytes that contain one owner's public key")
    return value


if TYPE_CHECKING:
    BytesWithPublicKey = bytes
else:

    class BytesWithPublicKey(bytes):
        """The type of subkeys that must have an owner, in the models of either pydantic."""

        @classmethod
        def __get_validators__(cls) -> Iterator[Parser]:
            yield _require_owner

        @classmethod
        def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
            schemas = import_extra("pydantic_core.core_schema", "schema")
            return schemas.no_info_after_validator_function(_require_owner, schemas.bytes_schema())


class SchemaValidator(RecordValidatorBase):
    """Checks records against a pydantic model. It needs the `schema` extra.

    Each field governs one key, and a `dict` field governs that key's subkeys. A plain value cannot be a dict. A value
    that pydantic would have to coerce fails, except for an int in place of a float. If several schemas govern a key,
    one of them must accept the record.

    Args:
        schema: A model class of pydantic 2 or `pydantic.v1`.
        allow_extra_keys: Whether to accept keys that no field governs. False refuses covey's own records too, so it
            does not suit a DHT that is used for averaging.
        prefix: If given, a field governs the key `{prefix}_{field}` in place of its bare name.
    """

    def __init__(self, schema: type, allow_extra_keys: bool = True, prefix: str | None = None) -> None:
        self._allow_extra_keys = allow_extra_keys
        self._schemas: list[tuple[type, str | None]] = []
        self._parsers: dict[bytes, list[Parser]] = {}
        self._add(schema, prefix)

    def _add(self, schema: type, prefix: str | None) -> None:
        if (schema, prefix) not in self._schemas:
            for name, parser in _parsers_of(schema).items():
                key = DHTID.generate(name if prefix is None else f"{prefix}_{name}").to_bytes(ID_BYTES)
                self._parsers.setdefault(key, []).append(parser)
            self._schemas.append((schema, prefix))

    def __getstate__(self) -> dict[str, Any]:
        """Parsers are closures, so a spawned process makes its own from the schemas."""
        return vars(self) | {"_parsers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _schemas=[], _parsers={})
        for schema, prefix in state["_schemas"]:
            self._add(schema, prefix)

    def validate(self, record: DHTRecord) -> bool:
        parsers = self._parsers.get(record.key)
        if parsers is None:
            return self._allow_extra_keys
        try:
            value = unpack(record.value)
            if record.subkey != NO_SUBKEY:
                value = {unpack(record.subkey): value}
            elif isinstance(value, dict):
                return False  # It would pass for entries that their owners never signed.
        except (ProtocolError, LimitError, TypeError):
            return False
        return any(_fits(value, parser) for parser in parsers)

    def merge_with(self, other: RecordValidatorBase) -> bool:
        if type(other) is not type(self):
            return False
        self._allow_extra_keys |= other._allow_extra_keys
        for schema, prefix in other._schemas:
            self._add(schema, prefix)
        return True


def _parsers_of(schema: Any) -> dict[str, Parser]:
    pydantic = import_extra("pydantic", "schema")
    is_class = isinstance(schema, type)
    if is_class and hasattr(schema, "model_fields"):
        return {name: _parser(pydantic, schema, name) for name in schema.model_fields}
    if is_class and hasattr(schema, "__fields__"):
        return {name: _v1_parser(schema, name) for name in schema.__fields__}
    raise TypeError(f"schema must be a model class of pydantic 2 or pydantic.v1, not {schema!r}")


def _parser(pydantic: Any, schema: Any, name: str) -> Parser:
    # A subclass keeps the field's own validators and the model's configuration.
    others = {other: (Any, pydantic.Field(None, validate_default=False)) for other in schema.model_fields}
    del others[name]
    model = pydantic.create_model(schema.__name__, __base__=schema, __cls_kwargs__={"populate_by_name": True}, **others)
    return lambda value: getattr(model.model_validate({name: value}), name)


def _v1_parser(schema: Any, name: str) -> Parser:
    def parse(value: Any) -> Any:
        parsed, errors = schema.__fields__[name].validate(value, {}, loc=name, cls=schema)
        if errors:
            raise ValueError(errors)
        return parsed

    return parse


def _fits(value: Any, parser: Parser) -> bool:
    try:
        return _is_unchanged(value, parser(value))
    except ValueError as error:
        logger.debug("A record does not fit its schema: %s", error)
        return False


def _is_unchanged(given: Any, parsed: Any) -> bool:
    """Readers get the value as it was given, so it must be right without pydantic's coercion."""
    if isinstance(parsed, enum.Enum):
        parsed = parsed.value
    elif hasattr(parsed, "model_dump"):
        parsed = parsed.model_dump(by_alias=True, exclude_unset=True)
    elif hasattr(parsed, "__fields_set__"):
        parsed = parsed.dict(by_alias=True, exclude_unset=True)

    if isinstance(given, dict) and isinstance(parsed, dict):
        names = {name: name for name in parsed}
        return given.keys() == parsed.keys() and all(
            _is_unchanged(name, names[name]) and _is_unchanged(item, parsed[name]) for name, item in given.items()
        )
    if isinstance(given, list | tuple) and isinstance(parsed, type(given)):
        return len(given) == len(parsed) and all(map(_is_unchanged, given, parsed))
    is_same_type = type(given) is type(parsed) or (type(given), type(parsed)) == (int, float)
    return is_same_type and (given == parsed or (given != given and parsed != parsed))  # NaN is a float too.
