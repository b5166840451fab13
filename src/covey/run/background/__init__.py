"""The half of a peer that runs on the event loop. `RunService` starts it."""
