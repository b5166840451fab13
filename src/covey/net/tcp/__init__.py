"""The real network: sockets, the handshake and encrypted frames."""
