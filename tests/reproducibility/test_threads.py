from types import SimpleNamespace

import pytest
import torch

from trainrelay.reproducibility import threads


def computed():
    """By torch's own loops, by MKL and by oneDNN."""
    numbers = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
    weight = torch.ones(8, 4, 3, 3, requires_grad=True)
    torch.conv2d(numbers.view(-1, 4, 32, 32), weight).sin().sum().backward()
    product = numbers.view(4, -1) @ numbers.view(-1, 4)
    return [each.tolist() for each in (numbers.sum(), numbers.dot(numbers), product, weight.grad)]


@pytest.mark.parametrize(
    "libraries",
    [
        threads._LIBRARIES,
        SimpleNamespace(),
        SimpleNamespace(MKL_Set_Num_Threads_Local=abs, omp_set_num_threads=abs),
    ],
    ids=["this torch", "no MKL", "another OpenMP"],
)
def test_one_thread_rounds_as_a_loader_worker_does_and_leaves_training_as_it_was(
    libraries, monkeypatch, request
):
    monkeypatch.setattr(threads, "_LIBRARIES", libraries)
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(1)
    in_a_worker = computed()
    torch.set_num_threads(2)
    in_training = computed()
    assert in_training != in_a_worker, "the test must compute something that the threads affect"
    with threads.one_thread():
        assert computed() == in_a_worker
    assert computed() == in_training
