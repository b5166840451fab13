"""The ways to keep a swarm private: a shared secret, an authority's tokens, or tokens of your own."""
