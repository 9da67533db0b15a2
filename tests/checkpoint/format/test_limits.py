"""State and stored JSON that are too deep or too long get an error that names them."""

import hashlib
from collections import OrderedDict

import pytest

from trainrelay.checkpoint.format import shard_file
from trainrelay.checkpoint.protocol.history import read_history, verify_checkpoints
from trainrelay.checkpoint.restore import read_state
from trainrelay.errors import Damaged, StateError

DEEP, LONG = b"[" * 100_000 + b"]" * 100_000, b"9" * 5000


def nested(levels, wrap):
    state = 1
    for _ in range(levels):
        state = wrap(state)
    return state


def rewrite(run, checkpoint, old, new):
    """With a digest that matches, as another program would have written it."""
    content = run.files.get(checkpoint.position.path).replace(checkpoint.sha256.encode(), b"0" * 64)
    assert old in content
    content = content.replace(old, new, 1)
    digest = hashlib.sha256(content).hexdigest().encode()
    run.files.put(checkpoint.position.path, content.replace(b"0" * 64, digest, 1))


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, lambda x: OrderedDict(a=x)])
def test_state_up_to_the_limits_comes_back_and_more_is_refused(start, run, wrap):
    training, largest = start(), {"deep": nested(100, wrap), "long": 1 - 10**4300}
    assert read_state(run.files, training.save(1, **largest)) == largest

    with pytest.raises(StateError, match=r"cannot save deep/.*up to 100 levels"):
        training.save(2, deep=nested(101, wrap))
    for state in (wrap(10**4300), {10**5000: 1}):
        with pytest.raises(StateError, match=r"cannot save long.*up to 4300 digits"):
            training.save(2, long=state)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"marker"', DEEP, "nested too deep"),
        (b'"marker"', LONG, "too many digits"),
        (b'"metrics":{}', b'"metrics":{"a":[[1]]}', "metrics.a"),
        (b'"format":1', b'"format":[]', "names no format"),
    ],
    ids=["deep", "long", "metric", "format"],
)
def test_a_manifest_that_cannot_be_read_is_damage(start, run, old, new, message):
    training = start()
    training.save(1, model="older")
    rewrite(run, training.save(2, model="marker"), old, new)

    (damage,) = verify_checkpoints(run)[1]["damage"]
    assert "step-00000002.json" in damage and message in damage
    assert start().restored == {"model": "older"}


@pytest.mark.parametrize("state", [b"[" * 700 + b"]" * 700, b'{"$size":[[1]]}'], ids=len)
def test_so_is_state_that_is_json_and_cannot_be_rebuilt(start, run, state):
    rewrite(run, start().save(1, model="marker"), b'"marker"', state)
    with pytest.raises(Damaged, match="state cannot be read"):
        read_state(run.files, read_history(run).choose("latest"))


@pytest.mark.parametrize("text", [DEEP, LONG], ids=["deep", "long"])
def test_so_are_a_record_and_a_shards_header(run, text):
    run.record("resume.0001", text.decode())
    with pytest.raises(Damaged, match=r"record resume\.0001 cannot be read"):
        read_history(run)
    with pytest.raises(Damaged, match="a shard's header cannot be read"):
        shard_file.Reader(len(text).to_bytes(8, "little") + text)
