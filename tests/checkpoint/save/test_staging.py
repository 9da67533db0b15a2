"""The host's buffers for a GPU's tensors."""

import random
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.harness.devices import EACH_DEVICE, meta_as_gpu
from trainrelay.checkpoint.save.pinned_memory import pinned_like, plan_blocks
from trainrelay.checkpoint.save.staging import StagingBuffers


def with_adam(*shapes):
    sizes = [4 * torch.Size(shape).numel() for shape in shapes]
    return {str(number): size for number, size in enumerate(sizes * 3)}


def transformer(words, width, layers):
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return with_adam((words, width), *(block + [(width,)] * 8) * layers)


@pytest.mark.parametrize(
    "sizes",
    [transformer(50257, 768, 12), transformer(30522, 384, 6), transformer(152064, 3584, 28)],
    ids=["GPT-2", "MiniLM", "seven billion"],
)
def test_pinned_blocks_are_hardly_larger_than_the_state(sizes):
    one_each = sum(1 << (size - 1).bit_length() for size in sizes.values())
    pinned, state = sum(each.size for each in plan_blocks(sizes)), sum(sizes.values())
    assert pinned < 1.01 * state and one_each > 1.3 * state


@pytest.mark.parametrize("seed", range(30))
def test_each_tensor_has_its_own_aligned_place_in_a_block_that_torch_does_not_round(seed):
    draw = random.Random(seed)
    sizes = {str(n): int(2 ** draw.uniform(-1, 24)) for n in range(draw.randint(1, 40))}
    blocks = plan_blocks(sizes)

    assert sorted(name for each in blocks for name in each.offsets) == sorted(sizes)
    for size, offsets in blocks:
        assert size.bit_count() == 1
        end = 0
        for name, offset in sorted(offsets.items(), key=lambda each: each[1]):
            assert offset >= end and offset % 64 == 0
            end = offset + sizes[name]
        assert end <= size


def varied(device):
    return {
        "weight": torch.rand(300, 3, 5, 5, device=device).to(memory_format=torch.channels_last),
        "half": torch.rand(7, device=device).bfloat16(),
        "mask": torch.rand(3, device=device) > 0.5,
        "count": torch.tensor(5, device=device),
        "complex": torch.rand(3, dtype=torch.complex64, device=device),
        "empty": torch.empty(0, 4, device=device),
    }


def test_buffers_that_share_a_block_hold_their_own_values(monkeypatch):
    sources = varied("cpu")
    with meta_as_gpu(monkeypatch):
        buffers = pinned_like(sources)
    for name, buffer in buffers.items():
        assert buffer.copy_(sources[name]).is_contiguous()
    torch.testing.assert_close(buffers, sources, rtol=0, atol=0)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("device", EACH_DEVICE)
def test_a_later_save_reuses_the_buffers_and_adds_the_new_ones(device, overlap):
    buffers, sources = StagingBuffers(overlap), varied(device)
    buffers.fill(sources)
    buffers.finish_copy()
    first = buffers.host["weight"]
    sources = varied(device) | {"half": torch.rand(9, device=device), "step": torch.tensor(1.0)}
    buffers.fill(sources)
    buffers.finish_copy()

    assert buffers.host["weight"] is first and first.is_pinned() == (device == "cuda")
    assert list(buffers.host) == list(sources)
    torch.testing.assert_close(buffers.host, sources, rtol=0, atol=0, check_device=False)


def test_the_saving_thread_moves_to_its_own_gpu_before_it_uses_a_stream(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock())
    buffers, third = StagingBuffers(overlap=True), torch.device("cuda", 2)
    buffers._copied = {third: mock.Mock()}
    buffers.finish_copy()
    assert cuda.mock_calls[:2] == [mock.call.set_device(third), mock.call.Stream(third)]


@pytest.mark.gpu
def test_a_save_on_the_second_gpu_opens_no_context_on_the_first(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two CUDA devices")
    script = f"""
import torch, trainrelay
torch.cuda.set_device(1)
objects = {{"model": torch.nn.Linear(8, 8, device="cuda")}}
with trainrelay.Checkpointer("one", objects, folder={str(tmp_path)!r}, overlap=True) as saving:
    saving.save(saving.restore() + 1)
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
