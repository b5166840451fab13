"""`covey bench`: rounds between a user's own machines, with each codec."""
