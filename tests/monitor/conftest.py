from tests.monitor.browser import browser, page, screen, server

__all__ = ["browser", "page", "screen", "server"]
