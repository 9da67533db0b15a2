import pytest
import torch

from trainrelay.cli.result import as_trainrelay_error
from trainrelay.errors import headline


class Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise OSError("row 7 is cut short")


def full_disk():
    with open("/dev/full", "wb", buffering=0) as file:  # noqa: PTH123
        file.write(b"x")


def bare_assertion():
    raise AssertionError


def wrapped():
    raise RuntimeError from KeyError("age")


def explained_badly():
    raise RuntimeError("cannot load") from KeyError("age")


def grouped():
    raise ExceptionGroup("unhandled errors in a TaskGroup", [OSError("row 7 is cut short")])


@pytest.mark.parametrize(
    ("fail", "line"),
    [
        (full_disk, "OSError in step 5: [Errno 28] No space left on device"),
        (bare_assertion, "AssertionError in step 5: raise AssertionError"),
        (explained_badly, "RuntimeError in step 5: cannot load (from KeyError: 'age')"),
        (grouped, "ExceptionGroup in step 5: OSError: row 7 is cut short"),
        (wrapped, "RuntimeError in step 5: KeyError: 'age'"),
        (
            lambda: list(torch.utils.data.DataLoader(Unreadable(), num_workers=1)),
            "OSError in step 5: row 7 is cut short",
        ),
        (
            lambda: torch.nn.Linear(1, 1, bias=False).load_state_dict({}),
            "RuntimeError in step 5: Error(s) in loading state_dict for Linear: "
            'Missing key(s) in state_dict: "weight".',
        ),
    ],
)
def test_a_headline_has_the_cause_in_one_line(fail, line):
    with pytest.raises(Exception) as raised:
        fail()
    assert headline(raised.value, " in step 5") == line


def test_a_long_cause_is_cut():
    assert 200 < len(headline(ValueError("x" * 9000 + " word" * 9000))) < 320


def test_a_bug_in_the_command_begins_with_its_cause():
    assert str(as_trainrelay_error(ValueError("no rows"))).splitlines()[0] == "ValueError: no rows"
