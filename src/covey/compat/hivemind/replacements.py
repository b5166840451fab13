"""What takes the place of Hivemind's internals, for programs that subclass them."""

_DILOCO = (
    "For local steps, as in OpenDiLoCo, give covey.Optimizer the strategy covey.optim.DiLoCo "
    "(docs/how-to/strategies.md)."
)
_EXCHANGES = (
    "For an exchange of your own, as in node0, use covey.optim.PowerSGD, or write a covey.optim.Strategy "
    "(docs/how-to/strategies.md)."
)
_STAGES = (
    "For a model that is split among peers, as in Petals and node0, use covey.Pipeline to train it "
    "(docs/how-to/pipelines.md), and covey.moe.Server to serve its blocks as experts (docs/how-to/experts.md)."
)
_RECORDS = "For records and searches, use covey.DHT and covey.dht.DHTNode (docs/how-to/dht.md)."

_BY_PACKAGE = {
    "averaging": [_EXCHANGES, _STAGES],
    "dht": [_RECORDS],
    "moe": [_STAGES],
    "optim": [_DILOCO, _EXCHANGES],
}


def advice_for(path: str) -> str:
    """Any program may stumble on a helper first, so the other packages name all replacements."""
    advice = _BY_PACKAGE.get(path.split(".")[1], [_DILOCO, _EXCHANGES, _STAGES])
    return " ".join([*advice, "See covey's docs/how-to/migrating-hivemind.md."])
