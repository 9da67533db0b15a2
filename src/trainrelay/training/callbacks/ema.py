"""An exponential moving average of the weights."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm

from trainrelay import torch_compat
from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.stateful import OptionalState
from trainrelay.distributed.dtensor import distribute_like, is_distributed
from trainrelay.recipe.schema import EmaConfig

_HALF = (torch.bfloat16, torch.float16)
_POWER_ITERATIONS = 3
_LARGEST_EXACT = 2048


class MovingAverage:
    def __init__(self, model: nn.Module, average: nn.Module, settings: EmaConfig) -> None:
        self.model, self.settings = model, settings
        self.average = average.eval()
        non_persistent.share_initial(average, model)
        self.residuals = Residuals(average)
        pairs = list(zip(average.modules(), model.modules(), strict=True))
        self._normalised = [pair for pair in pairs if any(map(_is_spectral, _parts(pair[0])))]
        self._with_extra_state = [
            pair for pair in pairs if type(pair[0]).get_extra_state is not nn.Module.get_extra_state
        ]
        self._masks = [
            (module, f"{torch_compat.pruned_tensor_name(hook)}_mask")
            for module in average.modules()
            for hook in torch_compat.forward_pre_hooks(module)
            if isinstance(hook, BasePruningMethod)
        ]

    @torch.no_grad()
    def update(self, updates: int, exact: bool = False) -> None:
        """`updates` counts this one. Buffers, such as batch statistics, are averaged too.

        With `exact`, spectral norms are worked out, where otherwise they are only tracked.
        """
        decay = self.settings.decay
        if self.settings.warmup:
            decay = min(decay, (1 + updates) / (10 + updates))
        # The mean of unit vectors is no unit vector, and the mean of masks is no mask.
        vectors = [
            (u, v) for own, its in self._normalised if its.training for u, v in _vectors(own)
        ]
        unaveraged = {id(each) for pair in vectors for each in pair}
        masks = {id(getattr(*each)) for each in self._masks}
        moving: list[Tensor] = []
        present: list[Tensor] = []
        pairs = zip(_tensors(self.average).items(), _tensors(self.model).values(), strict=True)
        for (name, old), new in pairs:
            if id(old) in unaveraged:
                continue
            if not (old.is_floating_point() or old.is_complex()) or id(old) in masks:
                old.copy_(new)
            elif old.dtype in _HALF:
                self.residuals.move(name, old, new, 1 - decay)
            elif isinstance(new, nn.Parameter):  # a frozen one too: a hook may move it
                moving.append(old)
                present.append(new)
            else:
                old.copy_(_lerp(old, new, 1 - decay))
        if moving:
            torch_compat.foreach_lerp_(moving, present, 1 - decay)
        for own, its in self._normalised:
            if its.training:
                for matrix, (u, v) in zip(_matrices(own), _vectors(own), strict=True):
                    _iterate(matrix, u, v, exact)

    def copy_unaveraged(self) -> None:
        """Non-persistent buffers, which may be caches, and extra state are taken as they are."""
        non_persistent.copy_buffers(self.average, self.model)
        for own, its in self._with_extra_state:
            state = its.get_extra_state()
            if not (isinstance(state, Tensor) and own.get_extra_state() is own.get_extra_state()):
                own.set_extra_state(copy.deepcopy(state))


class Residuals(OptionalState):
    """What each 16-bit average has lost to rounding. One update is too small to move it alone."""

    def __init__(self, average: nn.Module) -> None:
        self.halves = {k: v for k, v in _tensors(average).items() if v.dtype in _HALF}
        self._lost = {
            name: _zeros(each) for name, each in self.halves.items() if each.requires_grad
        }

    def move(self, name: str, old: Tensor, new: Tensor, weight: float) -> None:
        if name not in self._lost:
            if torch.equal(old, new):  # A frozen backbone is spared a copy of twice its size.
                return
            self._lost[name] = _zeros(old)
        is_weight = isinstance(new, nn.Parameter)
        exact = (torch.lerp if is_weight else _lerp)(old + self._lost[name], new.float(), weight)
        old.copy_(exact)
        self._lost[name] = exact - old if is_weight else (exact - old).nan_to_num(0, 0, 0)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(sorted(self._lost.items()))

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._lost = {}
        for name, saved in state.items():
            like = self.halves[name]
            self._lost[name] = _zeros(like).copy_(distribute_like(saved, like))


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.float32)


def _lerp(old: Tensor, new: Tensor, weight: float) -> Tensor:
    # An infinite mask would turn NaN if it were averaged with itself.
    return torch.where(old.isfinite(), old.lerp(new, weight), new)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those in the state_dict, each under one of its keys."""
    saved = {id(each): (key, each) for key, each in module.state_dict(keep_vars=True).items()}
    return {key: each for key, each in saved.values() if isinstance(each, Tensor)}


def _parts(module: nn.Module) -> list[Any]:
    """torch has spectral norm both as a parametrization and as a hook."""
    is_list = isinstance(module, ParametrizationList)
    return list(module.children() if is_list else torch_compat.forward_pre_hooks(module))


def _is_spectral(part: Any) -> bool:
    return isinstance(part, SpectralNorm) or torch_compat.spectral_norm_vectors(part) is not None


def _vectors(module: nn.Module) -> list[Any]:
    return [
        (getattr(module, f"{part.name}_u"), getattr(module, f"{part.name}_v"))
        if isinstance(part, SpectralNorm)
        else torch_compat.spectral_norm_vectors(part)
        for part in filter(_is_spectral, _parts(module))
    ]


def _matrices(module: Any) -> Iterator[Tensor]:
    """The weight that each of the module's spectral norms is given."""
    if not isinstance(module, ParametrizationList):
        for hook in filter(_is_spectral, _parts(module)):
            yield hook.reshape_weight_to_matrix(_whole(getattr(module, f"{hook.name}_orig")))
        return
    names = ["original"] if module.is_tensor else [f"original{n}" for n in range(module.ntensors)]
    given = [_whole(getattr(module, name)) for name in names]
    for part in _parts(module):
        if _is_spectral(part):
            yield torch_compat.spectral_norm_matrix(part, given[0])
        given = [part(*given)]


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def _iterate(matrix: Tensor, u: Tensor, v: Tensor, exact: bool) -> None:
    """The average is never in train mode, where spectral norm would find its singular vectors."""
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    left, right = u.to(matrix), v.to(matrix)
    # Power iteration lags when two singular values cross, which spectral norm makes common.
    if exact and min(matrix.shape) <= _LARGEST_EXACT and matrix.isfinite().all():
        is_wide = matrix.shape[0] < matrix.shape[1]
        top = torch.linalg.eigh(matrix @ matrix.H if is_wide else matrix.H @ matrix)[1][:, -1]
        right = matrix.H @ top if is_wide else top
    for _ in range(_POWER_ITERATIONS):
        left = normalize(matrix @ right, dim=0)
        right = normalize(matrix.H @ left, dim=0)
    u.copy_(left)
    v.copy_(right)
