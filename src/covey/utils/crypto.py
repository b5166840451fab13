"""RSA keys in the forms that Hivemind's authorizers and validators exchange. covey's own keys are Ed25519."""

import base64
import functools
from typing import Any, Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

__all__ = ["RSAPrivateKey", "RSAPublicKey"]

_PADDING = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.MAX_LENGTH)
_KEY_BITS, _MOST_KEY_BITS = 2048, 8192
_MOST_EXPONENT_BITS = 32


class RSAPublicKey:
    """Checks the signatures of an `RSAPrivateKey`."""

    def __init__(self, public_key: rsa.RSAPublicKey) -> None:
        self._key = public_key

    @classmethod
    def from_bytes(cls, key: bytes) -> Self:
        """Read OpenSSH's form, or raise `ValueError`. A peer could choose a key that takes long to use."""
        try:
            loaded = serialization.load_ssh_public_key(key)
        except UnsupportedAlgorithm as error:
            raise ValueError(str(error)) from None
        if not isinstance(loaded, rsa.RSAPublicKey):
            raise ValueError("it is not an RSA key")
        if loaded.key_size > _MOST_KEY_BITS or loaded.public_numbers().e.bit_length() > _MOST_EXPONENT_BITS:
            raise ValueError(f"RSA keys may have at most {_MOST_KEY_BITS} bits, and exponents {_MOST_EXPONENT_BITS}")
        return cls(loaded)

    def to_bytes(self) -> bytes:
        return self._key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def verify(self, data: bytes, signature: bytes) -> bool:
        try:
            self._key.verify(base64.b64decode(signature), data, _PADDING, hashes.SHA256())
        except (InvalidSignature, ValueError):
            return False
        return True


class RSAPrivateKey:
    """Signs for authorizers and `RSASignatureValidator`. It is a new key, unless one of `cryptography`'s is given."""

    def __init__(self, private_key: rsa.RSAPrivateKey | None = None) -> None:
        self._key = private_key or rsa.generate_private_key(65537, _KEY_BITS)

    @staticmethod
    @functools.cache
    def process_wide() -> "RSAPrivateKey":
        return RSAPrivateKey()

    @classmethod
    def from_bytes(cls, key: bytes) -> Self:
        """Read what `to_bytes` gives, or raise `ValueError`."""
        try:
            loaded = serialization.load_der_private_key(key, password=None)
        except (UnsupportedAlgorithm, TypeError) as error:
            raise ValueError(str(error)) from None
        if not isinstance(loaded, rsa.RSAPrivateKey):
            raise ValueError("it is not an RSA key")
        return cls(loaded)

    def to_bytes(self) -> bytes:
        """The secret itself, in DER and unencrypted. A pickle holds the same."""
        return self._key.private_bytes(
            serialization.Encoding.DER, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def sign(self, data: bytes) -> bytes:
        """RSA-PSS with SHA-256, in base64."""
        return base64.b64encode(self._key.sign(data, _PADDING, hashes.SHA256()))

    def get_public_key(self) -> RSAPublicKey:
        return RSAPublicKey(self._key.public_key())
