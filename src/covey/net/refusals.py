"""Why we turned someone away, logged once, though a refused peer keeps trying."""

import logging

logger = logging.getLogger(__name__)

_REMEMBERED = 256


class RefusalLog:
    def __init__(self) -> None:
        self._logged: dict[tuple[str, str], None] = {}

    def note(self, whom: str, reason: str) -> None:
        if (whom, reason) not in self._logged:
            logger.warning("Refused %s: %s", whom, reason)
            self._logged[whom, reason] = None
            if len(self._logged) > _REMEMBERED:
                del self._logged[next(iter(self._logged))]
