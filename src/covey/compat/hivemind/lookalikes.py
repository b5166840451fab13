"""`isinstance` for adapters of values that covey also makes itself."""


class Lookalike(type):
    """covey's results hold its own class, so its instances count as the adapter's, though not as a subclass's."""

    def __instancecheck__(cls, instance: object) -> bool:
        own = cls.__bases__[0]
        return super().__instancecheck__(instance) if isinstance(own, Lookalike) else isinstance(instance, own)
