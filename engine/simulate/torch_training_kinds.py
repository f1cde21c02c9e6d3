"""The kinds of kernel that only PyTorch's training steps have."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine.graph.work import BACKWARD
from engine.simulate.image_training_model import (
    BATCH_NORM,
    INPUT_GRADIENT,
    WALKING,
    WEIGHT_GRADIENT,
    depthwise_input_parts,
    depthwise_weight_parts,
    input_gradient_parts,
    last_batch_norm_parts,
    planar_batch_norm_parts,
    weight_gradient_parts,
)
from engine.simulate.kind import Kind, Mask, of_kernel
from engine.simulate.torch_model import (
    ELEMENTWISE,
    WINDOWED,
    elementwise_parts,
    windowed_parts,
)
from engine.simulate.torch_training_model import (
    ATTENTION_BACKWARD,
    BATCH_STATISTICS,
    EMBEDDING_BACKWARD,
    LOSS,
    MULTI_TENSOR,
    TWO_PASSES,
    attention_backward_parts,
    batch_statistics_parts,
    embedding_backward_parts,
    loss_parts,
    multi_tensor_parts,
    two_pass_parts,
)
from engine.simulate.work import Table

_LONG_ROW = 8192


def _is_backward(work: Table) -> Mask:
    return np.asarray(work.training == BACKWARD)


def _is_in_training(work: Table) -> Mask:
    return np.asarray(work.training > 0)


def _function(name: str) -> Callable[[Table], Mask]:
    return lambda work: np.asarray(work.function == name)


def _own_batch_norm(kernel: str, channels_last: int) -> Callable[[Table], Mask]:
    """Select the batch norms that PyTorch runs on its own kernels. It hands those in fp32 to cuDNN."""
    return lambda work: (work.kernel == kernel) & (work.itemsize == 2) & (work.channels_last == channels_last)


_OF_CONVOLUTION = {"dgrad": (input_gradient_parts, INPUT_GRADIENT), "wgrad": (weight_gradient_parts, WEIGHT_GRADIENT)}
_GRADIENTS = {
    **dict.fromkeys(("convolution", "convolution_1x1", "convolution_grouped"), _OF_CONVOLUTION),
    "depthwise": {"dgrad": (depthwise_input_parts, WINDOWED), "wgrad": (depthwise_weight_parts, WALKING)},
    "depthwise_last": {"dgrad": (depthwise_input_parts, WINDOWED), "wgrad": (windowed_parts, WINDOWED)},
}


def torch_training_kinds(forward: Mapping[str, Kind]) -> dict[str, Kind]:
    """Many are split from a kind of the forward pass."""

    def split(older: str, title: str, selects: Callable[[Table], Mask], *physics: Any) -> Kind:
        """The kind has the older one's physics, unless it is given its own `parts` and `start`."""
        own = dict(zip(("parts", "start"), physics, strict=False))
        return replace(forward[older], title=title, selects=selects, split_from=older, **own)

    return {
        **{
            f"torch_{name}": Kind(f"{title} of PyTorch's", of_kernel(f"torch_{name}"), parts, start)
            for name, title, parts, start in (
                ("cudnn_backward", "gradients of cuDNN's attention", attention_backward_parts, ATTENTION_BACKWARD),
                (
                    "attention_backward",
                    "gradients of memory-efficient attention",
                    attention_backward_parts,
                    ATTENTION_BACKWARD | {"sm_flops_per_clock": 500.0},
                ),
                ("norm_backward", "gradients of layer and RMS norms", two_pass_parts, TWO_PASSES),
                ("group_norm_backward", "gradients of group norms", two_pass_parts, TWO_PASSES | {"second_us": 10.0}),
                (
                    "softmax_backward",
                    "gradients of softmax kernels",
                    two_pass_parts,
                    TWO_PASSES | {"output_clocks": 0.4},
                ),
                ("batch_norm_train", "batch norms in training", batch_statistics_parts, BATCH_STATISTICS),
                ("batch_norm_backward", "gradients of batch norms", batch_statistics_parts, BATCH_STATISTICS),
                ("resample_backward", "gradients of pools", windowed_parts, WINDOWED | {"output_clocks": 1.5}),
                ("embedding_backward", "gradients of embeddings", embedding_backward_parts, EMBEDDING_BACKWARD),
                ("loss", "negative log likelihoods", loss_parts, LOSS),
                ("dropout", "dropout kernels", elementwise_parts, ELEMENTWISE | {"output_clocks": 0.4}),
                ("multi_tensor", "optimizers' kernels", multi_tensor_parts, MULTI_TENSOR),
            )
        },
        "torch_attention_backward_fp32": Kind(
            "gradients of memory-efficient attention in fp32",
            lambda work: (work.kernel == "torch_attention_backward") & (work.itemsize == 4),
            attention_backward_parts,
            ATTENTION_BACKWARD | {"sm_flops_per_clock": 250.0},
        ),
        "torch_gemm_backward": split("torch_gemm", "GEMMs of PyTorch's backward pass", _is_backward),
        "torch_gemm_even": split("vendor_even", "misaligned GEMMs of PyTorch's training", _is_in_training),
        "torch_gemm_odd": split("vendor_odd", "GEMMs with odd rows of PyTorch's training", _is_in_training),
        "torch_grouped_backward": split("torch_grouped", "gradients of grouped GEMMs", _is_backward),
        "torch_vector_backward": split("torch_vector", "dense elementwise gradients of PyTorch's", _is_backward),
        "torch_reduction_backward": split("torch_reduction", "sums of PyTorch's backward pass", _is_backward),
        "torch_cudnn_dropout": split("torch_cudnn_prompt", "cuDNN attention steps with dropout", _function("dropout")),
        "torch_softmax_long": split(
            "torch_softmax",
            "softmax kernels over a vocabulary",
            lambda work: _is_in_training(work) & (work.n >= _LONG_ROW),
        ),
        **{
            f"torch_{name}_{gradient}": split(
                f"torch_{name}",
                f"{of} gradients of {forward[f'torch_{name}'].title}",
                _function(gradient),
                *physics[gradient],
            )
            for name, physics in _GRADIENTS.items()
            for gradient, of in (("dgrad", "input"), ("wgrad", "weight"))
        },
        "torch_convolution_narrow_backward": split(
            "torch_convolution_narrow", "gradients of stems", _is_backward, weight_gradient_parts, WEIGHT_GRADIENT
        ),
        **{
            f"torch_{name}_{layout}": Kind(
                f"{title} with the channels {layout}", _own_batch_norm(f"torch_{name}", is_last), parts, BATCH_NORM
            )
            for name, title in (
                ("batch_norm_train", "16-bit batch norms"),
                ("batch_norm_backward", "gradients of 16-bit batch norms"),
            )
            for layout, is_last, parts in (("first", 0, planar_batch_norm_parts), ("last", 1, last_batch_norm_parts))
        },
    }
