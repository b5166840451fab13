"""Reaching peers that cannot be dialled: relays and hole punching."""
