"""A format is one `WeightsReader` and one line in `READERS`."""

import numpy as np

from tests.warm_start.models import Net
from tests.warm_start.steps import assert_same, start
from trainrelay.warm_start.readers import base, dispatch
from trainrelay.warm_start.weights import Weights


class NumpyReader(base.WeightsReader):
    endings = (".npz",)
    zip_members = ("*.npy",)

    def recognizes(self, head):
        return head.first_bytes.startswith(base.ZIP_MAGIC)

    def read(self, path, settings):
        with np.load(path, allow_pickle=False) as arrays:
            return Weights({key: base.to_tensor(array) for key, array in arrays.items()})


def test_listed_reader_is_found_in_a_folder_and_loads_its_format(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "READERS", [*dispatch.READERS, NumpyReader()])
    source, model = Net(), Net()
    np.savez(
        tmp_path / "net.npz", **{key: each.numpy() for key, each in source.state_dict().items()}
    )
    start(model, tmp_path)
    assert_same(model, source)
