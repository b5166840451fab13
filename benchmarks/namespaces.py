"""Test hosts in network namespaces of their own, joined by a bridge that reaches nothing else. Linux, as root.

Each host's link can have a rate, a cap for each flow and a delay, and the hosts can be partitioned.
A host can also have a firewall, or be the router of a home with NAT.
"""

import contextlib
import os
import secrets
import shutil
import subprocess

from benchmarks.process import Child

PUBLIC_SUBNET = "198.51.100"  # Reserved for documentation (RFC 5737). To covey it looks like the internet.

_FLOWS = 64  # Connections take the capped classes in turn, so up to this many never share one.


def why_unavailable():
    if not (shutil.which("ip") and shutil.which("nft")):
        return "needs the iproute2 and nftables packages"
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root, to make network namespaces"
    return None


class Namespaces:
    def __init__(self, hosts, subnet="10.77.0"):
        self._hosts, self._addresses = hosts, [f"{subnet}.{host + 1}" for host in range(hosts)]
        self._tag = f"covey-{secrets.token_hex(3)}"
        self._cleanups = contextlib.ExitStack()

    def __enter__(self):
        with self._cleanups as cleanups:
            self._add("switch")
            self._run("switch", "ip link add bridge0 up type bridge")
            for host in range(self._hosts):
                name = self._add(host)
                self._run("switch", f"ip link add port{host} up master bridge0 type veth peer name eth0 netns {name}")
                self._run(host, f"ip address add {self.address(host)}/24 dev eth0")
                self._run(host, "ip link set eth0 up")
                self._run(host, "ip link set lo up")
            self._cleanups = cleanups.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanups.close()

    def address(self, host):
        return self._addresses[host]

    def prefix(self, host):
        """The words that make a command run on a host."""
        return ["ip", "netns", "exec", f"{self._tag}-{host}"]

    def set_rate(self, host, mbit):
        """Limit what a host sends, and what it receives. It may be changed while traffic flows."""
        for where, device in [(host, "eth0"), ("switch", f"port{host}")]:
            self._run(
                where, f"tc qdisc replace dev {device} root handle 1: tbf rate {mbit}mbit burst 128kb latency 100ms"
            )

    def set_congestion_control(self, host, name):
        subnet = self.address(host).rpartition(".")[0]
        self._run(host, f"ip route replace {subnet}.0/24 dev eth0 congctl {name}")

    def cap_flows(self, host, mbit):
        """Limit what a host sends on each connection. Call it once, after `set_rate`."""
        flows = range(1, _FLOWS + 1)
        commands = ["qdisc add dev eth0 parent 1:1 handle 2: htb"]
        for flow in flows:
            commands.append(
                f"class add dev eth0 parent 2: classid 2:{flow:x} htb rate {mbit}mbit burst 64kb quantum 1514"
            )
            commands.append(f"qdisc add dev eth0 parent 2:{flow:x} bfifo limit {round(mbit * 12_500) + 131_072}")
        self._run(host, "tc -batch -", "\n".join(commands) + "\n")
        classes = ", ".join(f"{flow} : 2:{flow:x}" for flow in flows)
        rules = (
            f"ct mark 0 ct mark set numgen inc mod {_FLOWS} offset 1; meta priority set ct mark map {{ {classes} }};"
        )
        self._set_chain(host, "flows", "output", f"meta l4proto != tcp accept; {rules}")

    def add_delay(self, host, milliseconds, jitter=0):
        """Delay a host's link in each direction, give or take `jitter` milliseconds."""
        taps, seconds = (f"near{host}", f"far{host}"), (milliseconds / 1000, jitter / 1000)
        line = Child("-m", "benchmarks.delay_line", *taps, *seconds, prefix=self.prefix("switch"))
        assert self._cleanups.enter_context(line).stdout.readline(), "the delay line did not start"
        self._run("switch", f"ip link add detour{host} up type bridge")
        for device, bridge in zip((f"port{host}", *taps), (f"detour{host}", f"detour{host}", "bridge0"), strict=True):
            self._run("switch", f"ip link set {device} up master {bridge}")
        line.tell("go")

    def add_lan(self, hosts):
        """Join these hosts by a second network without limits, on `lan0`. Return their addresses on it."""
        bridge, addresses = f"lan{hosts[0]}", [f"10.78.{hosts[0]}.{host + 1}" for host in hosts]
        self._run("switch", f"ip link add {bridge} up type bridge")
        for host, address in zip(hosts, addresses, strict=True):
            far_end = f"peer name lan0 netns {self._tag}-{host}"
            self._run("switch", f"ip link add inner{host} up master {bridge} type veth {far_end}")
            self._run(host, f"ip address add {address}/24 dev lan0")
            self._run(host, "ip link set lan0 up")
        return addresses

    def add_home(self, router):
        """Return the name of a new host behind `router`. Packets for other homes' private addresses vanish there."""
        home, subnet = f"home{router}", f"192.168.{router}"
        name = self._add(home)
        self._run(router, f"ip link add lan0 up type veth peer name eth0 netns {name}")
        self._run(router, f"ip address add {subnet}.1/24 dev lan0")
        self._run(router, "ip route add blackhole default")
        self._run(router, "tee /proc/sys/net/ipv4/ip_forward", "1")
        self._run(home, f"ip address add {subnet}.2/24 dev eth0")
        for command in ("link set eth0 up", "link set lo up", f"route add default via {subnet}.1"):
            self._run(home, f"ip {command}")
        self.set_firewall(router, True)
        return home

    def set_nat(self, router, *, randomises):
        """Keep each connection's source port, or choose one at random."""
        rule = f"oifname eth0 masquerade {'fully-random' * randomises};"
        self._set_chain(router, "nat", "postrouting", rule, "nat")

    def set_firewall(self, host, is_on):
        """Drop what comes from outside, unless it answers a connection from within."""
        for hook in ("input", "forward"):
            self._set_chain(
                host, f"wall_{hook}", hook, "iifname eth0 ct state != { established, related } drop;" * is_on
            )

    def renumber(self, host):
        """Give a host, or a router, another address. Its connections fall silent."""
        self._run(host, f"ip address delete {self.address(host)}/24 dev eth0")
        subnet, _, number = self.address(host).rpartition(".")
        self._addresses[host] = f"{subnet}.{int(number) + self._hosts}"
        self._run(host, f"ip address add {self.address(host)}/24 dev eth0")

    def partition(self, side):
        """Drop every packet between the hosts of `side` and the rest."""
        for host in range(self._hosts):
            far = [self.address(other) for other in range(self._hosts) if (other in side) != (host in side)]
            self._set_chain(host, "cut", "input", f"ip saddr {{ {', '.join(far)} }} drop;")

    def heal(self):
        for host in range(self._hosts):
            self._set_chain(host, "cut", "input", "")

    def _add(self, name):
        subprocess.run(["ip", "netns", "add", f"{self._tag}-{name}"], check=True)
        self._cleanups.callback(subprocess.run, ["ip", "netns", "delete", f"{self._tag}-{name}"], check=True)
        return f"{self._tag}-{name}"

    def _set_chain(self, host, table, hook, rules, kind="filter"):
        chain = f"chain {hook} {{ type {kind} hook {hook} priority 0; {rules} }}"
        self._run(host, "nft -f -", f"table ip {table}\ndelete table ip {table}\ntable ip {table} {{\n{chain}\n}}\n")

    def _run(self, host, command, script=None):
        words = [*self.prefix(host), *command.split()]
        return subprocess.run(words, input=script, stdout=subprocess.PIPE, text=True, check=True).stdout
