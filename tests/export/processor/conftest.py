import json

import pytest

from trainrelay.artifact.processor_runtime import Processor

SERVED, TRAINED = "tests.export.processor.served", "tests.export.processor.trained"
# A processor's data set, its model and its collate function.
PARTS = {
    "Table": ("Customers", "linear", None),
    "Pictures": ("Photos", "convnet", None),
    "Masks": ("Photos", "segmenter", None),
    "Boxes": ("Photos", "Detector", "one_image"),
    "Words": ("Sentences", "Bag", "pad"),
}


@pytest.fixture
def prove(ship):
    """Exports the model that suits the processor `name`, which gets `args`."""

    def prove(name, *overrides, **args):
        data, model, collate = PARTS.get(name, PARTS["Table"])
        processor = {"target": f"{SERVED}:{name}", "args": {"classes": "$dataset.classes"} | args}
        parts = [f"data.val.target={TRAINED}:{data}", f"model.target={TRAINED}:{model}"]
        parts += [f"data.collate.ref={TRAINED}:{collate}"] if collate else []
        parts += [f"processor={json.dumps(processor)}"]
        overrides = [each.replace("trained:", f"{TRAINED}:") for each in overrides]
        return ship("Any", "Rows", *parts, *overrides, only="trace")

    return prove


@pytest.fixture
def answer():
    """What a consumer gets from an export's folder."""

    def answer(shipped, rows):
        processor, signature = (
            Processor.load(shipped.folder / "processor"),
            shipped.metadata["signature"],
        )

        def run(arrays):
            return shipped.session.run(
                None, dict(zip(shipped.shapes("inputs"), arrays, strict=True))
            )

        return processor.predict(run, [processor.read(row) for row in rows], signature)

    return answer
