"""What a demo keeps in the DHT for other machines: what it trains on and how, and each peer's final hash."""

import covey
from covey.cli.demo.errors import DemoError
from covey.cli.demo.methods import METHODS
from covey.dht import DHT
from covey.net.auth.invitation import is_invitation
from covey.utils.clock import get_dht_time

RUN_ID = "covey-demo"

_ABOUT_KEY, _HASHES_KEY = f"{RUN_ID}/about", f"{RUN_ID}/hashes"
_LIFETIME_SECONDS = 24 * 3600.0


def announce_demo(dht: DHT, corpus_digest: str, method: str) -> None:
    about = {"version": covey.__version__, "corpus": corpus_digest, "method": method}
    dht.store(_ABOUT_KEY, about, get_dht_time() + _LIFETIME_SECONDS)


def ask_about_demo(address: str) -> tuple[object, str]:
    """Check that a demo which this machine can join runs at `address`, and return its text's digest and its method."""
    where = "of that invitation" if is_invitation(address) else f"at {address}"  # An invitation holds a secret.
    with DHT([address], start=True, client_mode=True) as dht:
        about = dht.get(_ABOUT_KEY)
        if about is None or not isinstance(about.value, dict):
            raise DemoError(f"the swarm {where} is not running a demo; use the address that `covey demo` prints")
        if (version := about.value.get("version")) != covey.__version__:
            raise DemoError(f"the demo {where} runs covey {version}, not {covey.__version__}; install the same")
        if read_hashes(dht):
            raise DemoError(f"the demo {where} has just ended; start it again")
        if (method := str(about.value.get("method"))) not in METHODS:
            raise DemoError(f"the demo {where} uses a strategy that this covey lacks; install the same version")
        return about.value.get("corpus"), method


def publish_hash(dht: DHT, peer_id: str, weights_hash: str) -> None:
    dht.store(_HASHES_KEY, weights_hash, get_dht_time() + _LIFETIME_SECONDS, subkey=peer_id)


def read_hashes(dht: DHT) -> dict[str, str]:
    found = dht.get(_HASHES_KEY, latest=True)
    entries = found.value if found and isinstance(found.value, dict) else {}
    return {str(peer_id): str(entry.value) for peer_id, entry in entries.items()}
