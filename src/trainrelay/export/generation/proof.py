"""Proves the processor of a model that generates: its prompts, and its use of the cache."""

from typing import Any

import numpy as np
import torch

from trainrelay.artifact.decoder import STEP_INPUTS, Decoder
from trainrelay.artifact.processor_runtime import Arrays, RawRow
from trainrelay.export.errors import CannotShip
from trainrelay.export.generation.rounding import logit_errors
from trainrelay.export.generation.whole_rows import WholeRows
from trainrelay.export.processor.driving import Call, DrivenModel
from trainrelay.export.processor.isolated import IsolatedProcessor, ProcessorFailed
from trainrelay.export.processor.proof import AS_TRAINING, RawRowProof
from trainrelay.export.reference_model import ReferenceModel, Row

_GENERATED_ROWS, _GENERATED_TOKENS = 4, 6


class GenerationProof(RawRowProof):
    """Every row's prompt is compared with training's tokens. The first few rows also generate."""

    def __init__(
        self,
        reference: ReferenceModel,
        decoder: Decoder,
        tolerance: float,
        processor: IsolatedProcessor,
        classes: Any,
    ) -> None:
        super().__init__(reference, decoder.signature, processor, is_batched=True)
        if not processor.drives_model:
            problem = "it has preprocess and postprocess, which call the model only once"
            raise CannotShip(problem, "With export.generation, give it predict(run, rows)")
        self.decoder, self.tolerance = decoder, tolerance
        self.model = DrivenModel(self, decoder.run, tolerance)
        self._seen = self._other_ends = 0

    def check(self, group: list[Row], rows: list[RawRow]) -> None:
        fitting = self._check_prompts(group, rows)[:_GENERATED_ROWS]
        if self.prediction_fields is None and fitting:
            short = {"max_new_tokens": _GENERATED_TOKENS, "seed": 0}
            short = {name: value for name, value in short.items() if name in self.fields}
            numbers = [group[place].number for place in fitting]
            asked = [rows[place] | short for place in fitting]
            for number, row in zip(numbers, asked, strict=True):
                self._check_cache(number, self.model.predict([row], number)[1])
            predictions = self.model.predict(asked, numbers[0])[0]
            for number, row, prediction in zip(numbers, asked, predictions, strict=True):
                self.model.check_alone(number, row, prediction)
            self.note_fields(predictions)

    def check_quickly(self, group: list[Row], rows: list[RawRow]) -> int:
        self._check_prompts(group, rows)
        return 0

    def _check_prompts(self, group: list[Row], rows: list[RawRow]) -> list[int]:
        """Returns the places of the rows that the processor takes."""
        samples, fitting = WholeRows.of(self.reference.inputs_of(group)).token_lists(), []
        for place, (row, trained) in enumerate(zip(rows, samples, strict=True)):
            number = group[place].number
            try:
                ids, mask = self.processor.inputs([row], self.signature)[:2]
            except ProcessorFailed as error:
                if "context" in str(error):  # training has cut this row, and a server refuses it
                    continue
                raise self.failure("predict", [row], number, error) from None
            self._check_prompt(number, ids[0][mask[0, -ids.shape[1] :] != 0].tolist(), trained)
            fitting.append(place)
        return fitting

    def _check_prompt(self, number: int, prompt: list[int], trained: list[int]) -> None:
        """Training may have cut the row. Now and then, it joins a prompt's end to what follows."""
        pairs = enumerate(zip(prompt, trained, strict=False))
        place = next((n for n, (one, other) in pairs if one != other), None)
        self._seen, self._other_ends = self._seen + 1, self._other_ends + (place is not None)
        if place is not None and (place < len(prompt) - 1 or self._other_ends > 2 + self._seen / 4):
            raise CannotShip(
                f"in row {number}, the input 'input_ids' has {prompt[place]} at [{place}] where "
                f"the data set has {trained[place]}",
                AS_TRAINING.replace("preprocess", "predict"),
            )

    def _check_cache(self, number: int, calls: list[Call]) -> None:
        """After its last call, a row must have the logits that its tokens give in one pass."""
        if any(len(call.inputs[0]) > 1 for call in calls):  # it searches among several beams
            return
        fed: Arrays = []
        for inputs, _ in calls:
            has_past = inputs[len(STEP_INPUTS)].shape[2] > 0
            is_new = inputs[0].shape[1] > 1 and not has_past
            fed = [inputs[0]] if is_new else [*fed, inputs[0]]
        ids, (inputs, outputs) = np.concatenate(fed, 1), calls[-1]
        mask = inputs[1] if inputs[1].shape == ids.shape else np.ones_like(ids)
        logits = self.decoder.feed(ids, mask)[0], outputs[0][:, -1:]
        if (error := float(logit_errors(*map(torch.from_numpy, logits)))) > 2 * self.tolerance:
            raise CannotShip(
                f"in row {number}, the logits of its last call differ by {error:.2g} of their "
                "scale from those of the same tokens in one pass",
                "Give each call the cache that the last one returned, a mask that covers it, and "
                "positions that go on counting",
            )
