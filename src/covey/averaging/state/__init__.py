"""How a peer downloads a state from others."""
