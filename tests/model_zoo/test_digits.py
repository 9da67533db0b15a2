import pytest
import torch
from sklearn.datasets import load_digits

from trainrelay.data.loading import SeededSamples
from trainrelay.distributed.communicator import SINGLE_PROCESS
from trainrelay.errors import RecipeError
from trainrelay.model_zoo.digits import Digits, SmallCnn
from trainrelay.training.preflight.same_data import DataFingerprints


def test_every_digit_is_in_one_split_with_its_label():
    source = load_digits()
    published = [
        (image.flatten().tolist(), label)
        for image, label in zip(source.images, source.target, strict=True)
    ]
    splits = [Digits(split) for split in ("train", "val", "test")]
    scale = Digits.preprocessing["divide_by"]
    ours = [((scale * image).flatten().tolist(), label) for each in splits for image, label in each]
    assert sorted(ours) == sorted(published)
    assert [len(each) for each in splits] == [1437, 180, 180]
    assert all({str(label) for _, label in each} == set(Digits.classes) for each in splits)


def test_noise_follows_the_global_seed_and_leaves_the_data_as_it_was():
    noisy = Digits("val", noise=0.1)

    def drawn(seed):
        torch.manual_seed(seed)
        return noisy[0][0]

    assert torch.equal(drawn(0), drawn(0))
    assert not torch.equal(drawn(0), drawn(1))
    assert (drawn(0) - Digits("val")[0][0]).std() == pytest.approx(0.1, abs=0.03)


def test_network_takes_the_shape_that_the_metadata_gives():
    images = torch.zeros(2, *Digits.preprocessing["shape"])
    assert SmallCnn(classes=4, width=2)(images).shape == (2, 4)


def test_unknown_split_is_refused():
    with pytest.raises(RecipeError, match="did you mean val"):
        Digits("valid")


def test_run_that_began_without_a_fingerprint_goes_on():
    def state(split):
        return {"data.val": SeededSamples(Digits(split), list, 0, "").fingerprint()}

    fingerprints = DataFingerprints(state("val"), SINGLE_PROCESS)
    for stored in (state("val"), {"data.val": "180 samples"}):
        fingerprints.load_state_dict(stored)
    for stored in (state("test"), {"data.val": "18 samples"}):
        with pytest.raises(RecipeError, match=r"data\.val has changed"):
            fingerprints.load_state_dict(stored)
