"""The search, its use during training, and the spans."""

import math

import pytest
import torch
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from covey import cluster
from covey.cluster import DistributedDataParallel as DDP
from covey.cluster.engine.search import Plan, search
from tests.cluster.models import batch, close, loss_of, net, sgd, train, weights
from tests.cluster.ranks import everyones, on_ranks, rank

QUICK = cluster.Autotune(max_samples=12, warmup_steps=1, sample_steps=1, sample_seconds=0)


def searched(seconds_of, effect_of=lambda plan: plan):
    plans, steps = [], search(Plan(1024, False), 1 << 25, True, 60, effect_of)
    try:
        plans.append(next(steps))
        while True:
            plans.append(steps.send(seconds_of(plans[-1], plans.count(plans[-1]))))
    except StopIteration as end:
        return end.value, plans


@pytest.mark.parametrize("best", [Plan(1 << 12, True), Plan(1 << 22, False), Plan(1 << 26, True)])
def test_the_search_finds_the_bottom_of_a_valley(best):
    def seconds_of(plan, visit):
        return abs(math.log2(plan.bucket_bytes / best.bucket_bytes)) + (plan.hierarchical != best.hierarchical)

    assert searched(seconds_of)[0] == best


def test_one_lucky_time_does_not_win_and_plans_of_one_effect_are_timed_once():
    best, plans = searched(
        lambda plan, visit: 2 if plan.hierarchical else 1 if visit == 1 else 5, lambda p: p.hierarchical
    )
    assert (best.hierarchical, len(plans)) == (True, 6)


class Backwards(nn.Module):
    """Its layers are declared in the opposite order to their use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.last, self.middle, self.first = nn.Linear(40, 1), nn.Linear(40, 40), nn.Linear(4, 40)
        self.double()

    def forward(self, inputs):
        return self.last(self.middle(self.first(inputs).tanh()).tanh())


@on_ranks((2, 1))
def test_all_ranks_switch_together_and_results_stay_those_of_torch():
    ours, theirs = DDP(Backwards(), autotune=QUICK), TorchDDP(Backwards())
    optimizers, layouts = (sgd(ours, 0.01), sgd(theirs, 0.01)), []
    while not ours.inner.autotuner.is_done:
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            train(model, optimizer, [len(layouts)])
        names = tuple(tuple(member.name for member in bucket.tensors) for bucket in ours.bagua_buckets)
        layouts.append((names, ours.bagua_algorithm.hierarchical))
    close(weights(ours), weights(theirs))
    assert everyones(layouts) == [layouts] * 3
    assert len({names for names, _ in layouts}) > 2
    assert {hierarchical for _, hierarchical in layouts} == {False, True}
    assert [name.split(".")[0] for bucket in layouts[-1][0] for name in bucket][::2] == ["last", "middle", "first"]


@on_ranks(2)
def test_a_gan_tunes_both_its_models():
    def play(wrap):
        torch.manual_seed(rank())
        generator, critic = wrap(nn.Sequential(nn.Linear(4, 70), nn.Linear(70, 4)).double()), wrap(net(rank()))
        makes, judges = sgd(generator, 0.01), sgd(critic, 0.01)
        for step in range(40):
            fake = generator(batch(step))
            judges.zero_grad()
            (critic(fake.detach()).sigmoid() - critic(batch(step) + 1).sigmoid()).mean().backward()
            judges.step()
            makes.zero_grad()
            (-critic(fake).sigmoid().mean()).backward()
            makes.step()
        return generator, critic

    for ours, theirs in zip(play(lambda model: DDP(model, autotune=QUICK)), play(TorchDDP), strict=True):
        close(weights(ours), weights(theirs))
        assert ours.inner.autotuner.is_done


@on_ranks(2)
def test_spans_are_made_only_when_asked_for():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    model = DDP(net(), telemetry=rank() == 0)
    loss_of(model, 0).backward()
    spans = exporter.get_finished_spans()
    if rank():
        assert not spans
        return
    *ready, exchange = spans
    assert [span.name for span in spans] == ["tensor_ready"] * 6 + ["exchange"]
    assert [span.attributes["tensor_name"][0] for span in ready] == list("442200")
    assert set(exchange.attributes["tensor_names"]) == set(dict(net().named_parameters()))
