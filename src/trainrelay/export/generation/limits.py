"""What the configuration of a transformers model says of the lengths that it takes."""

from typing import Any

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length")
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size")
_UNSTATED_CONTEXT = 2048


def context_of(config: Any) -> int:
    """The most tokens of a prompt and its continuation."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length, LongRoPE changes its frequencies, and so voids the cache of a whole batch.
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    stated = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    return next((each for each in stated if each and each > 0), _UNSTATED_CONTEXT)


def window_of(config: Any) -> int | None:
    """How far back a token sees in some layers, if that is less than the context."""
    stated = (getattr(config, key, None) for key in _WINDOW_KEYS)
    return next((n for n in stated if isinstance(n, int) and 0 < n < context_of(config)), None)
