"""Finding experts in the swarm, and calling them."""
