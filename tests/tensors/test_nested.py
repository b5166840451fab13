import collections
import dataclasses

import torch

from covey.tensors.nested import flatten, leaves_of, map_tensors, structure_of, tensors_in, unflatten, with_leaves

Pair = collections.namedtuple("Pair", ["left", "right"])
A, B, C = torch.tensor(1), torch.tensor(2), torch.tensor(3)


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def test_the_stored_form_keeps_the_order_of_keys_and_tags_tuples():
    tensors = [C]
    stored = flatten(collections.OrderedDict(z=Pair(A, "tensor"), a=[B, {3: None}, ()]), tensors)
    assert stored == {"z": ("tuple", [("tensor", 1), "tensor"]), "a": [("tensor", 2), {3: None}, ("tuple", [])]}
    assert (type(stored), tensors) == (dict, [C, A, B])
    assert unflatten(stored, tensors) == {"z": (A, "tensor"), "a": [B, {3: None}, ()]}


def test_mapping_tensors_keeps_types_and_whatever_has_not_changed():
    value = {"z": Box(Pair(A, "text")), "a": [B], "kept": [C]}
    mapped = map_tensors(lambda tensor: tensor if tensor is C else -tensor, value)
    assert (mapped["z"].content.left, mapped["a"]) == (-1, [-2])
    assert mapped["kept"] is value["kept"]
    assert tensors_in(value) == [1, 2, 3]


def test_leaves_go_in_the_order_of_their_keys():
    value = {"z": (1, [2]), "a": Box(3)}
    assert leaves_of(value) == [Box(3), 1, 2]
    assert with_leaves(value, "xyz") == {"a": "x", "z": ("y", ["z"])}
    assert structure_of(value) == structure_of({"a": None, "z": [A, (B,)]})
    assert structure_of([A]) != structure_of({0: A})
