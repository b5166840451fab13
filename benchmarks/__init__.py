"""covey measured beside Hivemind and gloo. `docs/performance.md` gives the commands and the figures."""
