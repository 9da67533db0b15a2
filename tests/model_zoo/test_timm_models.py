import pytest
import timm
import torch

from trainrelay.errors import RecipeError
from trainrelay.model_zoo.optim import grouped
from trainrelay.model_zoo.timm_models import Classifier, Segmenter


@pytest.mark.parametrize(("name", "side"), [("test_resnet", 32), ("timm/test_vit", 160)])
def test_classifier_normalises_as_its_backbone_was_trained(name, side):
    model, images = Classifier(name, classes=3).eval(), torch.rand(2, 3, side, side)
    config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (config.mean, config.std))
    torch.testing.assert_close(model(images), model.head(model.backbone((images - mean) / std)))


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_segmenter_labels_every_pixel_and_takes_published_weights(name):
    model = Segmenter(name, classes=3, width=8)
    logits = model(torch.rand(2, 3, 70, 45))
    logits.square().sum().backward()
    assert logits.shape == (2, 3, 70, 45)
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []
    assert model.backbone.state_dict().keys() <= timm.create_model(name).state_dict().keys()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "densenet121", "regnety_002"])
def test_layer_decay_falls_from_the_head_to_the_stem(name):
    with torch.device("meta"):
        model = Classifier(name, classes=3)
    groups = grouped(model, lr=1, layer_decay=0.5).param_groups
    rate = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    rates = [rate[parameter] for parameter in model.parameters()]
    assert rates == sorted(rates)
    assert rates[0] < 0.1 < rates[-1] == 1


def test_unknown_model_is_refused():
    with pytest.raises(RecipeError, match="did you mean resnet18"):
        Classifier("resnet_18", 2)
