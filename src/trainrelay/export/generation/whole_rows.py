"""Gives a file the inputs of a training batch, so that the objective can score its logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainrelay.artifact.decoder import STEP_INPUTS, Decoder
from trainrelay.export.errors import CannotShip
from trainrelay.export.reference_model import Inputs


class FileOutputs(NamedTuple):
    logits: Tensor


class WholeRows(NamedTuple):
    """A batch without a cache. Its fields are the file's first inputs."""

    input_ids: Tensor
    attention_mask: Tensor
    position_ids: Tensor
    logits_to_keep: Tensor

    @classmethod
    def of(cls, inputs: Inputs) -> "WholeRows":
        """What `objective.inputs` leaves out is filled in as transformers does it."""
        args, given = inputs
        given = {k: v for k, v in given.items() if v is not None and k != "use_cache"}
        given |= {"input_ids": args[0]} if args else {}
        if args[1:] or "input_ids" not in given or not given.keys() <= set(STEP_INPUTS):
            raise CannotShip(
                f"the objective's inputs are {', '.join(given) or 'none'}",
                f"With export.generation, give input_ids and at most {', '.join(STEP_INPUTS[1:])}, "
                "by name, and compute the loss from the logits",
            )
        ids = given["input_ids"]
        places, keep = torch.arange(ids.shape[1]), given.get("logits_to_keep", 0)
        return cls(
            ids.long(),
            given.get("attention_mask", torch.ones_like(ids)).long(),
            given.get("position_ids", places).long().expand_as(ids),
            places[-keep:] if isinstance(keep, int) else places[keep],
        )

    def token_lists(self) -> list[list[int]]:
        """Each row, without its padding."""
        rows = zip(self.input_ids, self.attention_mask.bool(), strict=True)
        return [ids[mask].tolist() for ids, mask in rows]

    def logits(self, decoder: Decoder) -> Tensor:
        ids, mask, positions, keep = (each.contiguous().numpy() for each in self)
        # Not every operation of ONNX Runtime takes an empty tensor.
        arrays = decoder.inputs(ids, mask, keep=keep if len(keep) else None)
        arrays[STEP_INPUTS.index("position_ids")] = positions
        return torch.from_numpy(decoder.run(arrays)[0])[:, : len(keep)]


def file_outputs(decoder: Decoder, inputs: Inputs) -> Any:
    """What the objective scores in place of the model's outputs."""
    return FileOutputs(WholeRows.of(inputs).logits(decoder))
