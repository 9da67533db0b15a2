"""What `torch.save` wrote: a state dict, or the checkpoint of Lightning or another trainer."""

from pathlib import Path

from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers import base, trainer_files, unpickle
from trainrelay.warm_start.readers.base import FileHead, WeightsReader
from trainrelay.warm_start.weights import Weights

_OLD_FORMAT_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


class TorchReader(WeightsReader):
    endings = (".pt", ".pth", ".pth.tar", ".bin", ".ckpt")
    loads_whole_file = has_entries = True

    def recognizes(self, head: FileHead) -> bool:
        return head.first_bytes.startswith(base.ZIP_MAGIC) or _OLD_FORMAT_MAGIC in head.first_bytes

    def confirms(self, path: Path) -> bool:
        return not base.is_zip(path) or base.zip_has_member(path, "*/data.pkl", "*/constants.pkl")

    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        return trainer_files.unwrap(unpickle.load_torch(path), path, settings)
