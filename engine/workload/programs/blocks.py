"""LoRA and recomputation change the modules in a model's repeated blocks. They are applied to its twin."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from engine.base.errors import suggest
from engine.base.training_fields import Lora
from engine.base.values import shown
from engine.workload.programs.names import layers_of
from engine.workload.programs.tape import UnrecordableError
from engine.workload.programs.training_recorder import TrainingRecorder

_NO_BLOCKS = "has no repeated blocks, which are numbered modules with several others inside"


def add_recomputation(model: Any, recompute: str, recorder: TrainingRecorder) -> None:
    if recompute == "none":
        return
    modules = dict(model.named_modules())
    if recompute == "full":
        paths = [path for block in _blocks(model) for path in _callable(block, modules[block])]
        lack = _NO_BLOCKS
    else:
        paths = [path for path, each in modules.items() if path and _is_attention(each)]
        paths = [path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths)]
        lack = "has no module with Attention or Attn in the name of its class"
    if not paths:
        raise UnrecordableError(
            f"{lack}, so recompute ({recompute}) has nothing to do; call torch.utils.checkpoint in it instead"
        )
    for path in paths:
        modules[path].forward = partial(_checkpointed, modules[path].forward, path, recorder)


def _is_attention(module: Any) -> bool:
    return any(word in type(module).__name__.lower() for word in ("attention", "attn"))


def _checkpointed(
    forward: Callable[..., Any], path: str, recorder: TrainingRecorder, /, *args: Any, **kwargs: Any
) -> Any:
    def run(*args: Any) -> Any:
        with recorder.inside(path):
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def _blocks(model: Any) -> list[str]:
    """Return the paths of the innermost numbered blocks."""
    layers = layers_of(path for path, _ in model.named_modules())
    inner = [layer for path, layer in layers.items() if path != layer and path]
    blocks = {layer for layer in set(inner) if inner.count(layer) > 1}
    return sorted(block for block in blocks if not any(other.startswith(f"{block}.") for other in blocks))


def _callable(path: str, module: Any) -> Iterator[str]:
    """A list of modules is never called, so its members stand for it."""
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        for name, member in module.named_children():
            yield from _callable(f"{path}.{name}", member)
    else:
        yield path


def add_lora(model: Any, lora: Lora, recorder: TrainingRecorder) -> None:
    """Freeze the model, and add `lora_B(lora_A(x))` to the result of each linear layer that is a target."""
    linears = {path: each for path, each in model.named_modules() if _widths(each)}
    blocks = tuple(f"{block}." for block in _blocks(model))
    patterns = lora.targets or ()
    for pattern in patterns:
        if not any(Lora.matches(pattern, path) for path in linears):
            endings = dict.fromkeys(path.rpartition(".")[2] for path in linears)
            way_out = suggest(pattern, endings, most=8) if linears else "remove lora"
            raise UnrecordableError(f"has no linear layer that {shown(pattern)} in lora.targets names; {way_out}")
    targets = [
        path
        for path in linears
        if any(Lora.matches(each, path) for each in patterns) or (not patterns and path.startswith(blocks))
    ]
    if not targets:
        lack = "has no linear layers in its blocks" if blocks else _NO_BLOCKS
        raise UnrecordableError(f"{lack}; name the linear layers in lora.targets")
    model.requires_grad_(False)
    for path in targets:
        linear, (k, n) = linears[path], _widths(linears[path])
        for name, sizes in (("lora_A", (k, lora.rank)), ("lora_B", (lora.rank, n))):
            adapter = torch.nn.Linear(*sizes, bias=False, device="meta", dtype=linear.weight.dtype)
            twin = recorder.twins.of(adapter.weight, f"{path}.{name}.weight".lstrip("."), "parameter", converts=False)
            adapter.weight = torch.nn.Parameter(twin)
            linear.add_module(name, adapter)
        linear.forward = partial(_adapted, linear, linear.forward, bool(patterns))


def _widths(module: Any) -> tuple[int, ...]:
    """Return the widths of a linear layer's input and output, or nothing for any other module."""
    if isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return ()  # nn.MultiheadAttention reads this one's weight, and never calls it
    if isinstance(module, torch.nn.Linear):
        return module.in_features, module.out_features
    return tuple(module.weight.shape) if type(module).__name__ == "Conv1D" else ()  # as transformers names GPT-2's


def _adapted(linear: Any, forward: Callable[..., Any], is_named: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass may return something other than the product, as Llama 4's router does, and then has no adapter."""
    y, x = forward(*args, **kwargs), (*args, *kwargs.values())[0]
    if isinstance(y, torch.Tensor):
        return y + linear.lora_B(linear.lora_A(x))
    if is_named:
        raise UnrecordableError("returns no tensor that an adapter could add to; leave it out of lora.targets")
    return y
