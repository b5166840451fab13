"""covey measured beside Hivemind and gloo. `docs/explanation/performance.md` has the commands and figures."""
