"""The largest batch is worked out from a small one, and checked by running it."""

import pytest

import gemmscope
from tests.training.results import step, usual


def assert_is_the_largest(memory_at, within):
    largest = memory_at(1).largest_batch
    assert memory_at(largest).fits and not memory_at(int(largest * (1 + within)) + 1).fits


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_term_of_a_weights_gradient_does_not_grow_with_the_batch(micro_batches):
    def memory_at(batch):
        return usual(step(batch=batch, seq_len=64, micro_batches=micro_batches)).variants[0].memory

    assert_is_the_largest(memory_at, within=0)


def test_nor_does_a_repacked_copy_of_a_weight():
    def memory_at(batch):
        model = gemmscope.load("mlp", mode="train", widths=[4095, 16383, 4095], batch=batch)
        return gemmscope.profile(model, device="h100", backend="hgemm", fusion="full", error=False).variants[0].memory

    largest = memory_at(64).largest_batch
    assert memory_at(largest).fits and not memory_at(int(largest * 1.001)).fits


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_nor_do_pytorchs_workspaces_and_a_tied_weights_terms(micro_batches):
    torch = pytest.importorskip("torch")

    def memory_at(batch):
        with torch.device("meta"):
            net = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(2)))
            net[1].weight, x = net[0].weight, torch.empty(batch, 512, 2048)
        program = gemmscope.from_module(net, x, mode="train", micro_batches=micro_batches)
        result = gemmscope.profile(program, device="h100", backend="torch", fusion="eager", error=False)
        return result.variants[0].memory

    assert_is_the_largest(memory_at, within=0.001)  # the allocator rounds up the loss's few scalars
