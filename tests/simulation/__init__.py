"""covey's production protocol code on virtual time and a virtual network. A seed decides everything."""
