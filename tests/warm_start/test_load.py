import copy

import pytest
import torch
from ruamel.yaml import YAML
from torch import nn

from tests.warm_start.models import Net, tree
from tests.warm_start.steps import assert_same, settings
from trainrelay.errors import DataError, RecipeError
from trainrelay.warm_start.load import load_into
from trainrelay.warm_start.weights import Weights


def load(model, source, **keys):
    tensors = source.state_dict() if isinstance(source, nn.Module) else source
    return load_into(model, Weights(tensors), settings(**keys))


def advice(model, source, **keys):
    """Each block of recipe lines that the error prints."""
    with pytest.raises(RecipeError) as caught:
        load(model, source, **keys)
    blocks = str(caught.value).split("\nwarm_start:\n")[1:]
    return [YAML(typ="safe").load(block.splitlines()[0]) for block in blocks]


def linear():
    return nn.Linear(2, 2)


def stages(count=2):
    layers = nn.ModuleList(tree(fc=linear()) for _ in range(count))
    return tree(fc=linear(), layers=layers)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_wrapper_prefixes_are_ignored_on_both_sides(prefix):
    source, model = Net(), Net()
    load(model, {prefix + key: value for key, value in source.state_dict().items()})
    assert_same(model, source)
    wrapped = tree(backbone=tree(_orig_mod=Net().backbone), head=tree(module=Net().head))
    load(wrapped, source)
    assert_same(wrapped.backbone["_orig_mod"], source.backbone)


def test_sub_module_that_is_really_named_module_keeps_its_own_weights():
    source, model = (tree(fc=linear(), module=tree(fc=linear())) for _ in range(2))
    load(model, source)
    assert_same(model, source)


def test_rename_rules_apply_in_order():
    source = tree(attn=tree(Wqkv=nn.Linear(2, 6), out_proj=linear()))
    model = tree(self_attn=nn.MultiheadAttention(2, 1))
    rules = {".Wqkv.": ".in_proj_", ".attn.": ".self_attn.", "typo": "x"}
    report = load(model, source, rename=rules)
    assert torch.equal(model.self_attn.in_proj_weight, source.attn.Wqkv.weight)
    assert report.idle_rules == ["typo"]


def test_into_loads_one_sub_module_and_leaves_the_rest():
    source, model = stages(), tree(backbone=stages(), fc=linear())
    head = copy.deepcopy(model.fc)
    report = load(model, source, into="backbone")
    assert_same(model.backbone, source)
    assert_same(model.fc, head)
    assert report.outside == ["fc.weight", "fc.bias"]


def test_into_takes_the_same_sub_module_of_a_whole_model():
    source, model = (tree(backbone=stages(), decoder=stages()) for _ in range(2))
    load(model, source, into="backbone")
    assert_same(model.backbone, source.backbone)
    assert not torch.equal(model.decoder.fc.weight, source.decoder.fc.weight)


def test_modules_can_swap_and_can_fill_two_from_one():
    source, model = tree(a=linear(), b=linear()), tree(a=linear(), b=linear(), c=linear())
    load(model, source, modules={"a": ["b", "c"], "b": "a"})
    assert_same(model, tree(a=source.b, b=source.a, c=source.a))


def test_mapped_sub_module_wins_over_one_of_the_same_name():
    source, model = tree(student=linear(), teacher=linear()), tree(student=linear())
    load(model, source, modules={"teacher": "student"})
    assert_same(model.student, source.teacher)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"into": "layer"}, "into: the model has no tensors under layer; did you mean layers"),
        ({"modules": {"lyers": "layers"}}, "the file has no tensors under lyers; did you mean"),
        ({"modules": {"layers": "x"}}, "the model has no tensors under x"),
        ({"modules": {"layers.0": "", "layers.1": ""}}, "sends both"),
        ({"rename": {".0.": ".1."}}, "turns both"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(keys, cause):
    with pytest.raises(RecipeError, match=cause):
        load(stages(), stages(), **keys)


def test_unique_suffix_matches_in_both_directions_longest_first():
    source, longer, shorter = stages(), tree(net=tree(body=stages())), stages()
    load(longer, source)
    load(shorter, longer)
    assert_same(longer.net.body, source)
    assert_same(shorter, source)


def test_suffix_is_made_of_whole_parts():
    with pytest.raises(RecipeError, match="no tensor of the file fits"):
        load(tree(my_fc=linear()), tree(fc=linear()), allow_missing=["*"])


def test_spare_layer_of_a_deeper_file_does_not_fill_a_new_head():
    report = load(stages(2), tree(layers=stages(3).layers), allow_missing=["fc"])
    assert report.missing == ["fc.weight", "fc.bias"]


def test_new_layer_of_a_deeper_model_is_no_rival():
    source, model = stages(2), tree(net=stages(3))
    load(model, source, allow_missing=["net.layers.2"])
    assert_same(model.net.fc, source.fc)


def test_ambiguous_file_prints_lines_that_settle_it():
    source, model = tree(student=stages(), teacher=stages()), stages()
    [lines] = advice(model, source, allow_missing=["*"])
    assert lines == {"modules": {"student": ""}}
    load(model, source, **lines)
    assert_same(model, source.student)


def test_ambiguous_model_is_advised_the_sub_module_that_fits_best():
    source, model = stages(), tree(decoder=tree(fc=linear()), encoder=stages())
    [lines] = advice(model, source)
    load(model, source, **lines)
    assert_same(model.encoder, source)


def test_new_head_is_an_error_that_changes_nothing_until_it_is_allowed():
    source, model = Net(classes=5), Net(classes=3)
    before = copy.deepcopy(model)
    [lines] = advice(model, source)
    assert lines == {"allow_missing": ["head"]}
    assert_same(model, before)
    load(model, source, **lines)
    assert_same(model.backbone, source.backbone)
    assert_same(model.head, before.head)


def test_sub_module_under_another_name_is_suggested():
    source, model = tree(encoder=stages()), tree(backbone=stages())
    [lines] = advice(model, source)
    assert lines == {"modules": {"encoder": "backbone"}}
    load(model, source, **lines)
    assert_same(model.backbone, source.encoder)


def test_layers_of_equal_shape_are_shown_and_not_guessed():
    source = tree(fc=linear(), key=linear(), query=linear())
    model = tree(fc=linear(), q_proj=linear(), k_proj=linear())
    assert advice(model, source) == [{"allow_missing": ["q_proj", "k_proj"]}]
    with pytest.raises(
        RecipeError, match=r"(?s)the file has key\.bias.*the model has k_proj\.bias"
    ):
        load(model, source)


def test_report_puts_numbered_layers_together():
    model = stages(4)
    tensors = {key: value for key, value in model.state_dict().items() if "weight" in key}
    report = load(model, tensors, allow_missing=["*.bias"])
    assert "new, as allow_missing expects (5): fc.bias, layers.{0..3}.fc.bias" in str(report)


def test_report_groups_keys():
    source = tree(net=tree(body=stages(), head=nn.Linear(2, 9, bias=False)), aux=linear())
    model = tree(body=stages(), head=nn.Linear(2, 3, bias=False), neck=linear())
    assert str(load(model, source, allow_missing=["head", "n*"])).splitlines() == [
        "loaded (6): body.*",
        "renamed (6): net -> (top)",
        "new, as allow_missing expects (2): neck.*",
        "another shape (1): head.weight is [9, 2] in the file and [3, 2] here",
        "unused (2): aux.*",
    ]


def tied():
    model = tree(embedding=nn.Embedding(3, 2), head=nn.Linear(2, 3, bias=False))
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("kept", ["embedding.weight", "head.weight"])
def test_either_name_of_a_tied_tensor_loads_it(kept):
    source, model = tied(), tied()
    report = load(model, {kept: source.head.weight.detach()})
    assert_same(model, source)
    assert model.head.weight is model.embedding.weight
    assert report.missing == []


def test_two_values_for_a_tied_tensor_are_refused_until_one_is_set_aside():
    source, model = tree(embedding=nn.Embedding(3, 2), head=nn.Linear(2, 3, bias=False)), tied()
    [lines] = advice(model, source)
    load(model, source, **lines)
    assert torch.equal(model.head.weight, source.embedding.weight)


def test_batch_counter_may_be_absent_but_statistics_may_not():
    tensors = Net().state_dict()
    del tensors["backbone.1.num_batches_tracked"]
    assert load(Net(), tensors).missing == []
    del tensors["backbone.1.running_var"]
    assert advice(Net(), tensors) == [{"allow_missing": ["backbone.1.running_var"]}]


def test_half_precision_file_fills_a_lazy_float_model():
    source, model = linear().half(), nn.LazyLinear(2)
    load(model, source)
    assert_same(model, source.float())


def test_extra_state_of_a_module_is_loaded():
    class Labelled(nn.Linear):
        def get_extra_state(self):
            return self.labels

        def set_extra_state(self, labels):
            self.labels = labels

    source, model = Labelled(2, 2), Labelled(2, 2)
    source.labels, model.labels = ["cat", "dog"], []
    load(model, source)
    assert model.labels == ["cat", "dog"]


@pytest.mark.parametrize(
    ("bias", "cause"),
    [(torch.ones(2, dtype=torch.int8), "quantized"), (torch.full((2,), torch.nan), "NaN")],
)
def test_values_that_cannot_be_weights_are_refused(bias, cause):
    with pytest.raises(DataError, match=cause):
        load(linear(), {"weight": torch.ones(2, 2), "bias": bias})


@pytest.mark.parametrize(
    ("layout", "conv", "dense"), [("nhwc", (0, 2, 3, 1), (0, 1)), ("hwio", (2, 3, 1, 0), (1, 0))]
)
def test_marked_kernels_are_transposed_and_the_mark_is_suggested(layout, conv, dense):
    source, model = (
        tree(conv=nn.Conv2d(5, 4, (2, 3)), fc=linear(), table=nn.Embedding(2, 2)) for _ in range(2)
    )
    tensors = source.state_dict()
    tensors["conv.weight"] = tensors["conv.weight"].permute(conv)
    tensors["fc.weight"] = tensors["fc.weight"].permute(dense)
    assert advice(model, tensors)[0] == {"layout": layout}
    load(model, tensors, layout=layout)
    assert_same(model, source)
