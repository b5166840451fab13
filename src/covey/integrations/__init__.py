"""covey in other training frameworks. Each module needs the extra of its name."""

__all__: list[str] = []
