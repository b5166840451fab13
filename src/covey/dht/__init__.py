"""A Kademlia table of expiring records, by which peers find each other."""

from covey.dht.dht import DHT
from covey.dht.node import DHTNode
from covey.dht.routing import DHTID
from covey.dht.validators.base import CompositeValidator, DHTRecord, RecordValidatorBase
from covey.dht.validators.schema import BytesWithPublicKey, SchemaValidator
from covey.dht.validators.signatures import Ed25519SignatureValidator, RSASignatureValidator, owner_of, subkey_of

__all__ = [
    "DHT",
    "DHTID",
    "BytesWithPublicKey",
    "CompositeValidator",
    "DHTNode",
    "DHTRecord",
    "Ed25519SignatureValidator",
    "RSASignatureValidator",
    "RecordValidatorBase",
    "SchemaValidator",
    "owner_of",
    "subkey_of",
]
