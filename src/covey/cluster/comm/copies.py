"""What becomes of connections when a wrapped model is copied."""


class LeftOutOfCopies:
    """A copy or a pickle of a model gets None in place of this, and so is a plain local model."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()
