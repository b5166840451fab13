"""Remote experts beside Hivemind's: a mixture, a server under load, and beam search."""

import argparse
import contextlib
import importlib
import itertools
import os
import statistics
import sys
import tempfile
import time

import torch

from benchmarks.process import call_all, serve
from benchmarks.systems import add_common_options, addresses_of, report, start_dht, workers

WIDTH, EXPERTS, CLIENTS = 256, 8, 8
GRID, NODES, SAMPLES = (64, 64), 16, 128
GRID_UIDS = [f"grid.{i}.{j}" for i, j in itertools.product(*map(range, GRID))]
UIDS = [f"ffn.{number}" for number in range(EXPERTS)]


def seconds_for(work, repeats):
    """The median, after a warm-up."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def local_mixture(gate, modules, x):
    scores, chosen = gate(x).topk(2)
    output, weights = torch.zeros_like(x), scores.softmax(1)
    for number, module in enumerate(modules):
        rows, slots = (chosen == number).nonzero().T
        output = output.index_add(0, rows, weights[rows, slots, None] * module(x[rows]))
    return output


class Worker:
    def __init__(self, system):
        self.system, self.moe = system, importlib.import_module(f"{system}.moe")

    def host(self, path, learns):
        """Leave a copy of the experts at `path`, for the clients to check against."""
        options = {"nat_port_map": False, "num_handlers": 4} if self.system == "hivemind" else {}
        options |= {} if learns else {"optim_cls": lambda parameters: torch.optim.SGD(parameters, 0.0)}
        self.server = self.moe.Server.create(
            expert_uids=UIDS,
            hidden_dim=WIDTH,
            host_maddrs=["/ip4/127.0.0.1/tcp/0"],
            device="cpu",
            start=True,
            **options,
        )
        torch.save([self.server.module_backends[uid].module.state_dict() for uid in UIDS], path)
        return addresses_of(self.server.dht)

    def join(self, initial_peers, path):
        layers = importlib.import_module("covey.moe.server.layers")
        self.dht, self.modules = start_dht(self.system, initial_peers, client_mode=True), []
        for weights in torch.load(path):  # Both systems' ffn has the same tensors in the same order.
            self.modules.append(layers.FeedForward(WIDTH))
            self.modules[-1].load_state_dict(dict(zip(self.modules[-1].state_dict(), weights.values(), strict=True)))
        while not all(experts := self.moe.get_experts(self.dht, UIDS)):
            time.sleep(0.5)
        self.experts = experts

    def mixture(self, repeats):
        """Return the seconds of a remote and of a local step, each with Adam on the experts."""
        torch.manual_seed(0)
        options = {"in_features": WIDTH, "grid_size": [EXPERTS], "uid_prefix": "ffn.", "k_best": 2, "k_min": 2}
        layer, x = (
            self.moe.RemoteMixtureOfExperts(dht=self.dht, **options),
            torch.randn(SAMPLES, WIDTH).requires_grad_(),
        )
        torch.testing.assert_close(layer(x), local_mixture(layer.proj, self.modules, x), atol=5e-3, rtol=0)
        optimizer = torch.optim.Adam(torch.nn.ModuleList(self.modules).parameters(), fused=True)

        def local_step():
            optimizer.zero_grad()
            local_mixture(layer.proj, self.modules, x).square().mean().backward()
            optimizer.step()

        return seconds_for(lambda: layer(x).square().mean().backward(), repeats), seconds_for(local_step, 15)

    def load(self, number, rows, seconds):
        """Return the rows a second, forward and backward, that this client got through."""
        x, seed = torch.randn(rows, WIDTH, requires_grad=True), torch.randn(rows, WIDTH)
        started, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            x.grad, output = None, self.experts[number % 2](x)
            output.backward(seed)
            count += rows
        self.last = x, seed, output, self.modules[number % 2]
        return count, elapsed

    def check(self):
        x, seed, output, module = self.last
        expected = module(x)
        torch.testing.assert_close(
            [output, x.grad], [expected, *torch.autograd.grad(expected, x, seed)], atol=2e-2, rtol=0
        )

    def local_rate(self, rows):
        x, seed, module = torch.randn(rows, WIDTH, requires_grad=True), torch.randn(rows, WIDTH), self.modules[0]

        def passes():
            with torch.no_grad():
                module(x)
            module(x).backward(seed)

        return rows / seconds_for(passes, 31)

    def declare(self):
        self.nodes = nodes = [start_dht(self.system)]
        nodes += [start_dht(self.system, addresses_of(nodes[0])) for _ in range(NODES - 1)]
        for number, node in enumerate(nodes):
            self.moe.declare_experts(node, GRID_UIDS[number::NODES], time.time() + 7200)

    def search(self):
        """Return the seconds of a new client's first search, and of later ones."""
        nodes, uids = self.nodes, GRID_UIDS
        module = "hivemind.moe.client.beam_search" if self.system == "hivemind" else "covey.moe"
        searcher_class, times = importlib.import_module(module).MoEBeamSearcher, []
        for client in range(3):
            dht = start_dht(self.system, addresses_of(nodes[0]), client_mode=True)
            if self.system == "hivemind":  # Its DHT process dies if a call this large reaches it in pieces.
                dht.get_visible_maddrs()
                os.set_blocking(dht._inner_pipe.fileno(), True)
            searcher = searcher_class(dht, "grid.", GRID)
            for turn in range(4):
                torch.manual_seed(10 * client + turn)
                first, second = (torch.randn(SAMPLES, size) for size in GRID)
                started = time.perf_counter()
                found = searcher.batch_find_best_experts([first.numpy(), second.numpy()], 4)
                times.append(time.perf_counter() - started)
                best = (first[:, :, None] + second[:, None, :]).flatten(1).topk(4).indices.tolist()
                right = sum(
                    [expert.uid for expert in row] == [uids[n] for n in own]
                    for row, own in zip(found, best, strict=True)
                )
                assert right == SAMPLES or self.system == "hivemind", f"{right} of {SAMPLES} samples are right"
        return statistics.median(times[::4]), statistics.median(t for n, t in enumerate(times) if n % 4), right


@contextlib.contextmanager
def server_and_clients(system, count, *, learns):
    with workers("benchmarks.experts", system, 1 + count) as (server, *clients), tempfile.NamedTemporaryFile() as file:
        call_all(clients, "join", initial_peers=server.call("host", path=file.name, learns=learns), path=file.name)
        yield clients


def mixture(systems):
    seconds = {}
    for system in systems:
        with server_and_clients(system, 1, learns=True) as [client]:
            seconds[system], local = client.call("mixture", repeats=5 if system == "hivemind" else 31)
            seconds.setdefault("local", local)
    report(f"A mixture of {EXPERTS} experts, k=2, {SAMPLES} rows, forward and backward", seconds)


def load(systems, seconds=10):
    print(f"One server, {CLIENTS} clients on two experts, forward and backward")
    for system in systems:
        with server_and_clients(system, CLIENTS, learns=False) as clients:
            for rows in (64, 2048):
                for duration in (2, seconds):
                    for number, client in enumerate(clients):
                        client.begin("load", number=number, rows=rows, seconds=duration)
                    counts, times = zip(*(client.hear() for client in clients), strict=True)
                call_all(clients, "check")
                rate, local = sum(counts) / max(times), clients[0].call("local_rate", rows=rows)
                print(
                    f"  {system:9} batches of {rows:4}: {rate:7,.0f} rows a second, {rate / local:.0%} of local",
                    flush=True,
                )


def search(systems):
    results = {}
    for system in systems:
        with workers("benchmarks.experts", system, 1) as [worker]:
            worker.call("declare")
            *results[system], right = worker.call("search")
            print(f"{system} found the 4 best of 4,096 experts for {right} of {SAMPLES} samples")
    for index, title in enumerate(["A new client's first search", "Later searches"]):
        report(title, {system: times[index] for system, times in results.items()})


def main():
    cases = {case.__name__: case for case in (mixture, load, search)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    add_common_options(parser, ["covey", "hivemind"])
    arguments = parser.parse_args()
    for case in arguments.cases:
        cases[case](arguments.systems)


if __name__ == "__main__":
    serve(Worker(sys.argv[-1])) if "--worker" in sys.argv else main()
