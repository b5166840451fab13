"""Experts, beam search and mixtures, as Hivemind's programs use them."""

import math

import pytest
import torch

UIDS = ["ffn.0.1.0", "ffn.0.2.1", "ffn.2.0.1"]
GRID = (3, 3, 2)
SCORES = [[0.0, 9.0, 1.0], [0.5, 0.0, 0.25], [0.0, 0.0]]


@pytest.fixture
def server(hivemind):
    with hivemind.Server.create(None, UIDS, None, "ffn", 4, start=True, nat_port_map=False) as server:
        yield server


@pytest.fixture
def dht(hivemind, server):
    with hivemind.DHT(server.dht.get_visible_maddrs(), start=True) as dht:
        yield dht


def test_what_covey_makes_is_of_hiveminds_classes(hivemind, server, dht):
    from hivemind.moe.client.beam_search import MoEBeamSearcher
    from hivemind.moe.client.expert import batch_create_remote_experts

    searcher = MoEBeamSearcher(dht, "ffn", GRID, 4, False)
    best = searcher.find_best_experts(SCORES, 2, return_future=True).result()
    [row] = searcher.batch_find_best_experts([[each] for each in SCORES], 1, return_future=True).result()
    [[made, absent]] = batch_create_remote_experts([[hivemind.moe.ExpertInfo(UIDS[0], dht.peer_id), None]], dht)
    experts = [*best, *row, made, *hivemind.moe.get_experts(dht, UIDS[1:2])]
    assert ([expert.uid for expert in experts], absent) == ([UIDS[n] for n in (2, 1, 2, 0, 1)], None)
    assert all(isinstance(expert, hivemind.RemoteExpert) for expert in experts)

    class Mine(hivemind.RemoteExpert):
        pass

    assert not isinstance(made, Mine)
    assert not isinstance(searcher, hivemind.RemoteExpert)
    assert isinstance(Mine(hivemind.moe.ExpertInfo(UIDS[0], dht.peer_id), dht), Mine)
    assert searcher.negative_caching is False
    assert isinstance(server.dht, hivemind.DHT)
    schema = best[0].info["outputs_schema"]
    assert isinstance(schema, hivemind.BatchTensorDescriptor)
    assert {schema} == {hivemind.BatchTensorDescriptor(4)} != {hivemind.BatchTensorDescriptor(5)}
    assert server.module_backends[UIDS[0]].get_info() == best[0].info


def test_the_steps_of_a_beam_search(hivemind, server, dht):
    first, second, third = (hivemind.moe.ExpertInfo(uid, server.dht.peer_id) for uid in UIDS)
    searcher = hivemind.moe.MoEBeamSearcher(dht, "ffn.", GRID)
    beam = [(1.0, "ffn.2.", {0: third}), (0.0, "ffn.0.", {1: first, 2: second})]
    assert [searcher.get_initial_beam(SCORES[0], size) for size in (1, 3)] == [beam[:1], beam]
    found = searcher.get_active_successors(["ffn.", "ffn.0.2.", "ffn.1."], return_future=True).result()
    assert found == {"ffn.": {0: first, 2: third}, "ffn.0.2.": {1: second}, "ffn.1.": {}}
    assert searcher.get_active_successors(["ffn.0."], grid_size=2) == {"ffn.0.": {1: first}}
    flat = hivemind.moe.MoEBeamSearcher(dht, "ffn.0.2.", [2])
    assert flat.get_initial_beam([5, 3], 2) == [(3.0, "ffn.0.2.1.", {hivemind.moe.expert_uid.FLAT_EXPERT: second})]


@pytest.mark.parametrize(("kind", "combine"), [("", sum), ("Switch", math.prod)])
def test_a_mixture_scores_given_experts(hivemind, dht, kind, combine):
    layer = getattr(hivemind, f"Remote{kind}MixtureOfExperts")
    mixture = layer(in_features=4, grid_size=GRID, dht=dht, uid_prefix="ffn.", k_best=2, num_workers=2)
    assert isinstance(mixture, hivemind.RemoteMixtureOfExperts)
    experts, grid = hivemind.moe.get_experts(dht, UIDS), [torch.rand(3, size, requires_grad=True) for size in GRID]
    assert mixture.info == experts[0].info
    scores = mixture.compute_expert_scores(grid, [experts[1:], [], experts[:1]])
    places = [(0, (0, 2, 1)), (0, (2, 0, 1)), (2, (0, 1, 0))]
    expected = torch.stack([combine(each[row, n] for each, n in zip(grid, own, strict=True)) for row, own in places])
    assert (scores == -math.inf).tolist() == [[False, False], [True, True], [False, True]]
    torch.testing.assert_close(given := scores[scores.isfinite()], expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), grid) for each in (given, expected)))
    for uid in ["ffn.3.0.0", "ffn.0.0", "other.0.0.0"]:
        with pytest.raises(ValueError, match="is not in the grid"):
            mixture.compute_expert_scores(grid, [[hivemind.RemoteExpert(hivemind.moe.ExpertInfo(uid, None), dht)]] * 3)


def test_the_tables_of_expert_classes_follow_registration(hivemind, tmp_path, monkeypatch):
    from hivemind.moe.expert_uid import is_valid_prefix, is_valid_uid
    from hivemind.moe.server.layers import add_custom_models_from_file, name_to_block, name_to_input

    monkeypatch.setattr("covey.moe.server.layers._classes", {})
    assert "mine" not in name_to_block
    source = "import hivemind, torch\nhivemind.register_expert_class('mine', torch.ones)(torch.nn.LayerNorm)"
    (path := tmp_path / "mine.py").write_text(source)
    add_custom_models_from_file(str(path))
    assert (dict(name_to_block), dict(name_to_input)) == ({"mine": torch.nn.LayerNorm}, {"mine": torch.ones})
    checks = [(is_valid_uid(text), is_valid_prefix(text)) for text in ("ffn.1", "ffn.1.", "ffn.01")]
    assert checks == [(True, False), (False, True), (False, False)]
