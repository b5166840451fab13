"""Test hosts in network namespaces of their own, joined by a bridge that reaches nothing else. Linux, as root."""

import os
import secrets
import shutil
import subprocess


def why_unavailable():
    if not (shutil.which("ip") and shutil.which("nft")):
        return "needs the iproute2 and nftables packages"
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root, to make network namespaces"
    return None


class Namespaces:
    def __init__(self, hosts):
        self._hosts = hosts
        self._tag = f"covey-{secrets.token_hex(3)}"
        self._made = []

    def __enter__(self):
        try:
            switch = self._add("switch")
            _run(f"ip -n {switch} link add bridge0 up type bridge")
            for host in range(self._hosts):
                name = self._add(host)
                _run(f"ip -n {switch} link add port{host} up master bridge0 type veth peer name eth0 netns {name}")
                _run(f"ip -n {name} address add {self.address(host)}/24 dev eth0")
                _run(f"ip -n {name} link set eth0 up")
                _run(f"ip -n {name} link set lo up")
        except Exception:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        while self._made:
            _run(f"ip netns delete {self._made.pop()}")

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def prefix(self, host):
        """The words that make a command run on a host."""
        return ["ip", "netns", "exec", f"{self._tag}-{host}"]

    def partition(self, side):
        """Drop every packet between the hosts of `side` and the rest."""
        for host in range(self._hosts):
            far = [self.address(other) for other in range(self._hosts) if (other in side) != (host in side)]
            rule = f"type filter hook input priority 0; ip saddr {{ {', '.join(far)} }} drop;"
            self._nft(host, f"flush ruleset\ntable ip cut {{\nchain input {{\n{rule}\n}}\n}}\n")

    def heal(self):
        for host in range(self._hosts):
            self._nft(host, "flush ruleset\n")

    def _add(self, name):
        _run(f"ip netns add {self._tag}-{name}")
        self._made.append(f"{self._tag}-{name}")
        return self._made[-1]

    def _nft(self, host, script):
        subprocess.run([*self.prefix(host), "nft", "-f", "-"], input=script, text=True, check=True)


def _run(command):
    subprocess.run(command.split(), check=True)
