"""What members must agree on before they work together."""

import hashlib
import itertools
from collections.abc import Sequence

from covey.net.frames import encode
from covey.utils.text import printable

Terms = Sequence[tuple[str, str]]
"""Named values in a fixed order, such as `("tensor 0", "float32[3, 4]")`."""


def digest_of(terms: Terms) -> bytes:
    return hashlib.blake2b(encode(terms), digest_size=16).digest()


def first_difference(ours: Terms, theirs: Terms) -> str:
    """Name the first term in which another peer differs from us."""
    for our_term, their_term in itertools.zip_longest(ours, theirs):
        if our_term == their_term:
            continue
        if our_term and their_term and our_term[0] == their_term[0]:
            difference = f"{our_term[0]} is {our_term[1]} here and {their_term[1]} there"
        elif our_term and our_term[0] not in dict(theirs):
            difference = f"{our_term[0]} is {our_term[1]} here and absent there"
        elif their_term and their_term[0] not in dict(ours):
            difference = f"{their_term[0]} is absent here and {their_term[1]} there"
        else:
            difference = f"{(our_term or their_term)[0]} comes in another order"
        return printable(difference, 500)
    return "its settings have another digest"
