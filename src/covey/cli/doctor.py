"""`covey doctor`: takes the steps of joining, and tries the device. Its explanations are the library's own errors."""

import asyncio
import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Annotated

import typer

from covey.cli.bootstrap import HostOption, IdentityOption, ProxyOption, SecretOption, TokenOption, split_addresses
from covey.errors import AdmissionError, IdentityInUseError, PeerError, UnreachableError, VersionError
from covey.net import Host, Identity, Limits, Multiaddr, speed_test
from covey.net.auth.gates import choose_gate
from covey.net.auth.invitation import read_initial_peers
from covey.net.links.link import Link
from covey.net.links.linking import DIAL_SECONDS
from covey.net.nat.reachability import ask_for_dial_back
from covey.net.tcp.proxy import Proxy
from covey.net.tcp.secure import PROTOCOL_VERSION
from covey.net.tcp.sockets import explain, hang_up
from covey.net.tcp.transport import TcpTransport
from covey.utils import environment
from covey.utils.text import describe, printable

_PINGS = 5


class _Failed(Exception):
    """A step has failed, and has said why."""


def doctor(
    address: Annotated[
        str | None, typer.Argument(help="A peer's address, or an invitation. Without one, only the device is checked.")
    ] = None,
    host_maddrs: HostOption = None,
    identity_path: IdentityOption = None,
    secret_path: SecretOption = None,
    token_path: TokenOption = None,
    proxy: ProxyOption = None,
    device: Annotated[
        str | None, typer.Option(help="The torch device to check.", show_default="the accelerator, if there is one")
    ] = None,
) -> None:
    """Check, step by step, whether this machine can join a swarm and use its GPU, and say what to change if not.

    The steps are name lookup, TCP, handshake, version, admission, dial-back, relay, delay and bandwidth. Then two peers
    in this process average tensors on the device.

    The bandwidth test sends for up to 3 s each way. To test a forwarded port, name it in --host_maddrs.

    The exit status is 1 if this machine cannot join through any of the addresses, or if its device fails.
    """
    can_join = address is None or _check_joining(address, host_maddrs, identity_path, secret_path, token_path, proxy)
    if not (_check_device(device) and can_join):
        raise typer.Exit(1)


def _check_joining(
    address: str,
    host_maddrs: HostOption,
    identity_path: IdentityOption,
    secret_path: SecretOption,
    token_path: TokenOption,
    proxy: ProxyOption,
) -> bool:
    addresses, secret = read_initial_peers(address)
    gate = choose_gate(secret, secret_path=secret_path, token_path=token_path)
    identity = Identity.load_or_create(identity_path) if identity_path else Identity()
    proxy = proxy or environment.text("COVEY_PROXY")

    async def examine() -> bool:
        transport = TcpTransport(identity, Limits(), proxy=Proxy(proxy) if proxy else None)
        async with await Host.create(
            identity=identity,
            host_maddrs=split_addresses(host_maddrs) or "0.0.0.0:0",
            gate=gate,
            admit=lambda _: None,  # It holds nothing for strangers, so there is nothing to warn of.
            transport=transport,
            use_auto_relay=False,
        ) as host:
            for target in addresses:
                print(f"Checking {target}", flush=True)
                with contextlib.suppress(_Failed):
                    await _Examination(host, transport, target).run()
                    return True
        return False

    can_join = asyncio.run(examine())
    print("This machine can join." if can_join else "This machine cannot join through that address.", flush=True)
    return can_join


def _check_device(name: str | None) -> bool:
    """It comes last, since a broken driver may hang or end the process."""
    print("Checking the device", flush=True)
    step = "torch"
    try:
        if name is None and not importlib.util.find_spec("torch"):
            _say("note", step, "it is not installed, so this machine can run `covey dht` but cannot train")
            return True
        from covey.cli import device_check

        step = "device"
        if reason := device_check.why_no_accelerator():
            _say("note", "accelerator", f"there is none: {reason}")
        device = device_check.open_device(name)
        _say("ok", step, device_check.describe_device(device))
        step = "round"
        device_check.check_rounds(device)
    except Exception as error:  # Drivers and builds of torch fail in many ways.
        _say("FAILED", step, " ".join(describe(error).split()))
        return False
    _say("ok", step, f"two peers found the mean of tensors on {device}, exactly and with a codec")
    return True


class _Examination:
    def __init__(self, host: Host, transport: TcpTransport, address: Multiaddr) -> None:
        self._host, self._transport, self._address = host, transport, address

    async def run(self) -> None:
        await self._check_tcp()
        link = await self._check_link()
        await self._check_relay(link, is_needed=not await self._check_dial_back(link))
        with self._step("delay"):
            for _ in range(_PINGS):
                if not await link.answers(DIAL_SECONDS):
                    raise link.error or UnreachableError("it does not answer pings; is it frozen?")
            _say("ok", "delay", f"{1e3 * (link.liveness.least_round_trip or 0):.1f} ms there and back")
        with self._step("bandwidth"):
            sent, received = (8 * rate / 1e6 for rate in await speed_test.measure(link))
            _say("ok", "bandwidth", f"{sent:,.1f} Mbit/s to it, {received:,.1f} Mbit/s from it")

    async def _check_tcp(self) -> None:
        dialler, address = self._transport.dialler, self._address.of_relay() if self._address.relay else self._address
        dialler.trusted_names.add(address.host)
        with self._step("name lookup"):
            targets = await dialler.targets(address)
        found = "the proxy does it" if dialler.uses_proxy(address) else ", ".join(target.host for target in targets)
        _say("ok", "name lookup", found if address.is_name else "none is needed")
        with self._step("TCP"):
            for target in targets:
                with contextlib.suppress(*() if target is targets[-1] else [UnreachableError]):
                    hang_up(await dialler.connect(target))
                    break
        _say("ok", "TCP", f"port {address.port} is open" + ", through the proxy" * dialler.uses_proxy(address))

    async def _check_link(self) -> Link:
        passed = {"handshake": "a peer answers", "version": f"both speak protocol {PROTOCOL_VERSION}"}
        try:
            link = await self._host.dial(self._address)
        except PeerError as error:
            is_refusal = isinstance(error, AdmissionError | IdentityInUseError)
            step = "admission" if is_refusal else "version" if isinstance(error, VersionError) else "handshake"
            for earlier in list(passed)[: [*passed, "admission"].index(step)]:
                _say("ok", earlier, passed[earlier])
            raise self._failure(step, error) from None
        _say("ok", "handshake", f"peer {link.peer_id} answers, on a {link.route.way.value} connection")
        _say("ok", "version", passed["version"])
        _say("ok", "admission", f"by {self._host.gate.scheme}" if self._host.gate else "the swarm is open to anyone")
        return link

    async def _check_dial_back(self, link: Link) -> bool:
        port = self._transport.listening()[0].port
        try:
            verdict = await ask_for_dial_back(link, port)
        except PeerError:
            _say("note", "dial-back", "that peer cannot see this machine, behind a relay or a proxy")
            return False
        if verdict.failure:
            advice = "For direct connections, forward a TCP port to this machine or open it, and name it in host_maddrs"
            _say("note", "dial-back", f"{verdict.address} cannot be dialled ({verdict.failure}). {advice}")
        else:
            _say("ok", "dial-back", f"others can dial {verdict.address}")
        return not verdict.failure

    async def _check_relay(self, link: Link, *, is_needed: bool) -> None:
        try:
            if circuits := self._host.circuits:
                async with asyncio.timeout(DIAL_SECONDS):
                    await circuits.reserve(link)
                    await circuits.call_ourselves(link)
        except (PeerError, OSError) as error:
            effect = "Unless another peer does, this one will work in client mode" if is_needed else "None is needed"
            _say("note", "relay", f"that peer does not relay for us ({explain(error)}). {effect}")
        else:
            _say("ok", "relay", "others can call this machine through that peer")

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            raise self._failure(name, error) from None

    def _failure(self, step: str, error: PeerError) -> _Failed:
        _say("FAILED", step, str(error).removeprefix(str(self._address)).lstrip(": "))
        return _Failed()


def _say(outcome: str, step: str, text: str) -> None:
    print(f"  {outcome:6}  {step:11}  {printable(text)}", flush=True)
