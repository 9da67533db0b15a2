"""The gate on generation: the file must write what transformers' `generate` writes.

The file is fed the tokens that transformers chose, so the two stay comparable after a tie.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainrelay.artifact.decoder import Decoder, left_padded
from trainrelay.artifact.runner import latency_ms
from trainrelay.artifact.schema import BATCH
from trainrelay.evaluation.scores import Batch, Predictor, score_predictors
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.gate import compare
from trainrelay.export.gate.gate import GateFindings, check_metrics, groups_to_check
from trainrelay.export.gate.judge import NUDGES
from trainrelay.export.generation.cached_model import (
    CacheSignature,
    plain_generation,
    takes_logits_to_keep,
)
from trainrelay.export.generation.rounding import beyond_rounding, logit_errors
from trainrelay.export.generation.whole_rows import FileOutputs, WholeRows
from trainrelay.export.reference_model import Inputs, nudged_outputs
from trainrelay.process import child

Prompts = list[list[int]]

_STEPS, _LARGE_BATCH, _FIRST_ROWS = 8, 16, 64
# Beyond the data's longest row, a prompt is as long as this many parameters times tokens allow.
_LONG_PROMPT_BUDGET, _LONG_PROMPT = 2e11, 4096
_ADVICE = "The exporter has lost something of how this model treats positions, masks or its cache"


@dataclass
class _Side(Predictor):
    index: int

    def predict(self, batch: Batch) -> Any:
        return batch.shared[self.index]


class GenerationGate:
    """`decoders` are ways to run one file. The first sees every case, and all the short ones."""

    def __init__(
        self, signature: CacheSignature, decoders: Sequence[Decoder], tolerance: float
    ) -> None:
        self.signature, self.reference = signature, signature.reference
        self.decoders, self.tolerance = decoders, tolerance
        self.findings = GateFindings({"logits": 0.0})
        self._steps = min(_STEPS, signature.context // 2)
        groups = self.reference.groups(
            min(_FIRST_ROWS, self.reference.settings.max_rows or _FIRST_ROWS)
        )
        batches = (WholeRows.of(self.reference.inputs_of(group)) for group in groups)
        self._rows = sorted((row for each in batches for row in each.token_lists()), key=len)
        self._longest_row = len(self._rows[-1])

    def check(self) -> None:
        """The quick cases come first."""
        typical = len(self._rows[len(self._rows) // 2])
        for lengths in ([1], [2], [typical], [3, typical], [typical, 1, self._longest_row]):
            self._check_prompts(lengths, self.decoders)
        self._check_prompts([1 + n % min(typical, 12) for n in range(_LARGE_BATCH)], self.decoders)
        self._check_far_positions()
        self._check_all_rows()
        if window := self.signature.window:
            self._check_prompts([window + 2, max(window - 2, 1)], self.decoders[:1])
        parameters = sum(each.numel() for each in self.reference.model.parameters())
        affordable = min(int(_LONG_PROMPT_BUDGET / parameters), _LONG_PROMPT)
        self._check_prompts([max(affordable, self._longest_row)], self.decoders[:1])
        if (checked := self.findings.sizes["total"][1] + 1) < (context := self.signature.context):
            self.findings.notes.add(
                f"generation was checked on up to {checked} tokens, at positions up to {context}"
            )
        self._measure_latency(typical)

    def _prompts(self, lengths: Sequence[int]) -> Prompts:
        """Each begins with another row, and goes on with the following ones if it must."""
        most, rows = self.signature.context - self._steps, self._rows[::-1]
        return [
            list(islice(chain.from_iterable(islice(cycle(rows), n, None)), min(length, most)))
            for n, length in enumerate(lengths)
        ]

    def _check_prompts(self, lengths: Sequence[int], decoders: Sequence[Decoder]) -> None:
        ids, mask = left_padded(prompts := self._prompts(lengths))
        width, (written, expected) = ids.shape[1], self._generate(ids, mask)
        ids = np.concatenate([ids, written[:, :-1]], 1)
        mask = np.concatenate([mask, np.ones_like(written[:, :-1])], 1)
        keep = np.arange(width - 1, total := ids.shape[1])
        whole = WholeRows(*map(torch.from_numpy, decoders[0].inputs(ids, mask, keep=keep)[:4]))
        # Where each call ends. The second way gives a cache several tokens at once, too.
        ways = {"without a cache": [total], "with a cache": list(range(width, total + 1))}
        if width > 3:
            ways["with a cache"].insert(0, width // 2)
        sizes = sorted(map(len, prompts))
        what = f"a prompt of {sizes[0]} token{'s' * (sizes[0] > 1)}"
        if sizes[1:]:
            what = f"a padded batch of {len(sizes)} prompts of {sizes[0]} to {sizes[-1]} tokens"
        for number, decoder in enumerate(decoders):
            for way, ends in ways.items():
                case = f"{what}, {way}{' and without graph optimisation' if number else ''}"
                actual = self._run(case, _in_pieces, decoder, whole, ends)
                self._compare(whole, expected, actual, case, generated=True)
        self._note_sizes(len(prompts), width, total)

    @torch.no_grad()
    def _generate(self, ids: Any, mask: Any) -> tuple[Any, Tensor]:
        """The tokens that transformers writes, and its logits for each."""
        child.heartbeat()
        model: Any = self.reference.model_on_device
        with plain_generation(model):
            found = model.generate(
                input_ids=torch.tensor(ids, device=self.reference.device),
                attention_mask=torch.tensor(mask, device=self.reference.device),
                max_new_tokens=self._steps,
                do_sample=False,
                use_cache=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return found.sequences[:, ids.shape[1] :].cpu().numpy(), torch.stack(found.logits, 1).cpu()

    def _check_far_positions(self) -> None:
        """A few tokens that are spread over the context try positions that no prompt reaches."""
        ids = torch.tensor(self._prompts([2 * _STEPS]))
        count, context = ids.shape[1], self.signature.context
        positions = torch.linspace(0, context - 1, count, dtype=torch.float64).long()
        rows = WholeRows(ids, torch.ones_like(ids), positions[None], torch.arange(count))
        expected = self._kept(self.reference.outputs(self._as_inputs(rows)), rows)
        case = f"positions from 0 to {context - 1}"
        self._compare(rows, expected, self._run(case, rows.logits, self.decoders[0]), case)

    def _check_all_rows(self) -> None:
        reference, findings = self.reference, self.findings
        validated = reference.builder.recipe.data.val is not None
        sides = [_Side(0), _Side(1)] if validated else []
        if scores := score_predictors(sides, self._compared_batches(), reference.objective):
            expected, actual = (each.compute() for each in scores)
            findings.metrics = {"pytorch": expected, "export": actual}
            check_metrics(reference, expected, actual, self.tolerance)

    def _compared_batches(self) -> Iterator[Batch]:
        reference = self.reference
        for number, group in enumerate(groups_to_check(reference, self.findings)):
            inputs = reference.inputs(batch := reference.batch(group))
            rows, outputs = WholeRows.of(inputs), reference.outputs(inputs)
            case = f"rows {group[0].number} to {group[-1].number} of the data"
            actual = self._run(case, rows.logits, self.decoders[0])
            self._compare(rows, self._kept(outputs, rows), actual, case)
            yield Batch(number, batch, (outputs, FileOutputs(actual)))
            self._longest_row = max(self._longest_row, width := rows.input_ids.shape[1])
            self._note_sizes(len(group), width, width)

    def _run(self, case: str, call: Callable[..., Tensor], *arguments: Any) -> Tensor:
        child.heartbeat()
        try:
            return call(*arguments)
        except Exception as error:
            raise CannotShip(f"fails on {case}: {last_line(error)}", _ADVICE) from error

    def _compare(
        self, rows: WholeRows, expected: Tensor, actual: Tensor, case: str, generated: bool = False
    ) -> None:
        if actual.shape != expected.shape:
            shapes = f"{list(actual.shape)} and should have {list(expected.shape)}"
            raise CannotShip(f"logits has shape {shapes}, on {case}", _ADVICE)
        if not actual.numel():
            return
        padding = rows.attention_mask[:, rows.logits_to_keep] == 0
        errors = logit_errors(expected, actual).masked_fill(padding, 0)
        if (wrong := errors > self.tolerance).any():
            wrong = self._beyond_rounding(rows, wrong, expected, actual)
        self.findings.errors["logits"] = max(self.findings.errors["logits"], float(errors.max()))
        wanted, written = expected.argmax(2), actual.argmax(2)
        if not wrong.any():
            if errors.max() > self.tolerance:
                self.findings.excuses["differ as much as PyTorch's own rounding does"] += 1
            # With logits this close, another token is one of two best that tie.
            if generated and not torch.equal(wanted, written):
                self.findings.excuses["pick another of two tokens that tie"] += 1
            return
        row, place = wrong.nonzero()[0].tolist()
        size = f"{errors[row, place]:.2g} of their scale where {self.tolerance:g} is allowed"
        problem = f"its logits differ by {size}"
        if generated:
            problem = f"at generated token {place + 1}, {problem}"
        if generated and (own := written[row, place]) != (right := wanted[row, place]):
            problem += f", and it writes token {own} where transformers writes {right}"
        close = errors[wrong].max() < compare.ROUNDING_CAP
        advice = f"{_ADVICE}. If it is only rounding, raise export.tolerance" if close else _ADVICE
        raise CannotShip(f"{problem}, on {case}", advice)

    def _beyond_rounding(
        self, rows: WholeRows, wrong: Tensor, expected: Tensor, actual: Tensor
    ) -> Tensor:
        shares = [self.tolerance * share for share in NUDGES]
        model, inputs = self.reference.model_on_device, self._as_inputs(rows)
        plain = self._kept(self.reference.outputs(inputs), rows)
        nudged = (self._kept(each, rows) for each in nudged_outputs(model, inputs, shares))
        return beyond_rounding(wrong, expected, actual, plain, nudged, self.tolerance)

    def _as_inputs(self, rows: WholeRows) -> Inputs:
        given = rows._asdict() | {"use_cache": False}
        if not takes_logits_to_keep(self.reference.model):
            del given["logits_to_keep"]
        return (), given

    def _kept(self, outputs: Any, rows: WholeRows) -> Tensor:
        logits: Tensor = outputs.logits
        is_whole = logits.shape[1] == rows.input_ids.shape[1]
        return logits[:, rows.logits_to_keep] if is_whole else logits

    def _note_sizes(self, batch: int, tokens: int, total: int) -> None:
        findings = self.findings
        findings.batch_sizes.add(batch)
        findings.shapes.add(((batch, tokens),))
        for name, size in {BATCH: batch, "tokens": tokens, "total": total}.items():
            findings.sizes[name] = 1, max(size, *findings.sizes.get(name, (1,)))

    def _measure_latency(self, length: int) -> None:
        """For each token, over a short answer to a typical prompt."""
        prompts = self._prompts([length])
        calls: dict[str, Callable[[], object]] = {
            "export": lambda: self.decoders[0].greedy(prompts, self._steps),
            "pytorch": lambda: self._generate(*left_padded(prompts)),
        }
        self.findings.latency_ms = {n: latency_ms(c) / self._steps for n, c in calls.items()}


def _in_pieces(decoder: Decoder, rows: WholeRows, ends: Sequence[int]) -> Tensor:
    """The logits that `rows` asks for, from calls that each go on from the last one's cache."""
    ids, mask, _, keep = (each.numpy() for each in rows)
    found, cache = [], None
    for start, end in zip([0, *ends], ends, strict=False):
        own = keep[(start <= keep) & (keep < end)] - start
        logits, cache = decoder.feed(
            ids[:, start:end], mask[:, :end], cache, own if len(own) else None
        )
        found.append(logits[:, : len(own)])
    return torch.from_numpy(np.concatenate(found, 1))
