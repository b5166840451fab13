"""Everything between this host and one peer: connections, calls and liveness."""
