"""A real tensor's twin has its sizes and strides on the meta device. A module is recorded on twins of its tensors."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from engine.workload.programs.known_values import KnownValues
from engine.workload.programs.tape import Tape, UnrecordableError

_SAMPLE = 1 << 12
_SMALL_STD = 0.02
_ARRAY_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class Twins:
    """Tensors that share a storage get twins that share one too, as tied weights must."""

    def __init__(self, tape: Tape, known: KnownValues) -> None:
        self._tape, self._known = tape, known
        self._storages: dict[int, tuple[Any, Any]] = {}
        """Each real storage is kept beside its twin, so that no other can take its `id`."""

    def of(self, real: Any, name: str, role: str) -> Any:
        if real.layout != torch.strided or real.is_nested or type(real) not in (torch.Tensor, torch.nn.Parameter):
            raise UnrecordableError(f"has {name}, which is no plain dense tensor; convert it to one")
        storage = real.untyped_storage()
        is_new = id(storage) not in self._storages
        if is_new:
            self._storages[id(storage)] = storage, torch.UntypedStorage(storage.nbytes(), device="meta")
        twin = torch.empty(0, dtype=real.dtype, device="meta")
        twin.set_(self._storages[id(storage)][1], real.storage_offset(), real.shape, real.stride())
        if is_new:
            self._tape.held.append({"storage": self._tape.storage(twin), "name": name, "role": role})
            self._tape.held[-1] |= _drawn_like(real.detach(), name, role)
            is_data = role == "parameter" or (role == "input" and real.is_floating_point())
            if not (is_data or real.is_meta):
                self._known.give(twin, real, is_example=role == "input")
        return twin

    def constant(self, tensor: Any, module: str) -> Any:
        """Return the twin of a tensor that the pass makes on the host, or finds outside the module."""
        return tensor if tensor.is_meta else self.of(tensor, f"{module}.constant".lstrip("."), "constant")


def _drawn_like(real: Any, name: str, role: str) -> dict[str, Any]:
    """Return what a run needs to draw values like the tensor's, which keep the activations of a deep model finite."""
    has_values = not real.is_meta and real.numel() > 0
    if not (real.is_floating_point() or real.is_complex()):
        return {"bounds": (int(real.min()), int(real.max()))} if has_values else {}
    if has_values and real.is_floating_point() and role != "parameter":
        sample = real.flatten()[:: -(-real.numel() // _SAMPLE)].float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        mean, std = float(sample.mean()), float(sample.std(correction=0))
        std = min(std, mean / 8) if name.endswith("var") else std  # a variance must stay positive
        return {"mean": float(f"{mean:.3g}"), "std": float(f"{abs(std):.3g}")}
    if role == "input":
        return {}
    if sum(size > 1 for size in real.shape) > 1:
        return {"std": float(f"{math.prod(real.shape[1:] if real.dim() != 3 else real.shape[2:]) ** -0.5:.3g}")}
    return {"mean": float(name.endswith(("weight", "var", "gamma", "scale"))), "std": _SMALL_STD}


class CudaAsMeta(TorchFunctionMode):  # type: ignore[misc]
    """Under this mode, what a module puts on a GPU goes to the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        if func is torch.Tensor.to and len(args) > 1 and is_gpu(args[1]):
            args = (args[0], "meta", *args[2:])
        if func in _INDEXING and isinstance(args[1], tuple):
            args = (args[0], tuple(map(_on_host, args[1])), *args[2:])
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
            if func in _ARRAY_MAKERS and not isinstance(args[0], torch.Tensor):  # on meta they drop their values
                return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return func(*args, **kwargs)


def _on_host(index: Any) -> Any:
    """PyTorch would make a list of indices into a meta tensor, without its values."""
    is_list = isinstance(index, list) and index and all(type(each) is int for each in index)
    return torch.tensor(index, device="cpu") if is_list else index


def is_gpu(device: Any) -> bool:
    is_named = isinstance(device, str | torch.device) and str(device).startswith(("cuda", "meta"))
    return is_named or type(device) is int
