"""A real tensor's twin has its sizes and strides on the meta device. A module is recorded on twins of its tensors."""

import math
from typing import Any
from weakref import WeakSet

import torch

from engine.workload.programs.known_values import KnownValues
from engine.workload.programs.schema import MAX_TEXT, StridedTensor
from engine.workload.programs.tape import Tape, UnrecordableError

_SAMPLE = 1 << 12
_SMALL_STD = 0.02

WITHOUT_VALUES: WeakSet[Any] = WeakSet()
"""While a module was built without weights, something that has no values was written into these storages."""


class Twins:
    """Tensors that share a storage get twins that share one too, as tied weights must.

    With `floats`, the twins of floating-point tensors have that dtype.
    """

    def __init__(self, tape: Tape, known: KnownValues, floats: Any = None) -> None:
        self._tape, self._known, self._floats = tape, known, floats
        self._storages: dict[int, tuple[Any, Any]] = {}
        """Each real storage is kept beside its twin, so that no other can take its `id`."""
        self._inputs: list[int] = []
        self._parameters: set[StridedTensor] = set()

    @property
    def parameters(self) -> int:
        return sum(math.prod(each.shape) for each in self._parameters)

    def of(self, real: Any, name: str, role: str, converts: bool = True) -> Any:
        if torch.nn.parameter.is_lazy(real):
            raise UnrecordableError(f"has {name}, which is lazy and has no shape yet; call the module once first")
        is_wrapper = type(real).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if real.layout != torch.strided or real.is_nested or real.is_quantized or is_wrapper:
            raise UnrecordableError(f"has {name}, which is no plain dense tensor; convert it to one")
        name = "".join(filter(str.isprintable, name))[-MAX_TEXT:]
        dtype = self._floats if self._floats and converts and real.is_floating_point() else real.dtype
        storage = real.untyped_storage()
        is_new = id(storage) not in self._storages
        if is_new:
            nbytes = storage.nbytes() // real.itemsize * dtype.itemsize
            self._storages[id(storage)] = storage, torch.UntypedStorage(nbytes, device="meta")
        twin = torch.empty(0, dtype=dtype, device="meta")
        twin.set_(self._storages[id(storage)][1], real.storage_offset(), real.shape, real.stride())
        if role == "parameter":
            self._parameters.add(self._tape.view(twin))
        if role == "input":
            self._tape.place(twin)  # so that an input's first view has the shape that the module was given
        if is_new:
            self._hold(twin, twin if storage in WITHOUT_VALUES else real.detach(), name, role)
            self._inputs += [id(storage)] if role == "input" else []
        return twin

    def constant(self, tensor: Any, module: str) -> Any:
        """Return the twin of a tensor that the pass makes on the host, or finds outside the module."""
        name = f"{module}.constant".lstrip(".")
        return tensor if tensor.is_meta else self.of(tensor, name, "constant", converts=False)

    def release_inputs(self) -> None:
        """Leave the inputs' twins to their holders, since a pass frees a cache's tensors as it replaces them."""
        while self._inputs:
            del self._storages[self._inputs.pop()]

    def _hold(self, twin: Any, real: Any, name: str, role: str) -> None:
        held = {"storage": self._tape.storage(twin), "name": name, "role": role}
        self._tape.held.append(held | _drawn_like(real, name, role))
        if role == "parameter" or real.is_meta:
            return
        if role != "input" or not real.is_floating_point() or _is_additive_mask(real):
            self._known.give(twin, real, is_example=role == "input")


def _is_additive_mask(real: Any) -> bool:
    is_hidden = real <= torch.finfo(real.dtype).min
    return bool(is_hidden.any() and (is_hidden | (real == 0)).all())


def _is_rising(real: Any) -> bool:
    """Tell whether a vector is sorted, as offsets must be."""
    is_whole_vector = real.dim() == 1 and len(real) == real.untyped_storage().nbytes() // real.itemsize
    return is_whole_vector and len(real) > 1 and bool((real[1:] >= real[:-1]).all())


def _drawn_like(real: Any, name: str, role: str) -> dict[str, Any]:
    """Return what a run needs to draw values like the tensor's, which keep the activations of a deep model finite."""
    has_values = not real.is_meta and real.numel() > 0
    if not (real.is_floating_point() or real.is_complex()):
        return {"bounds": (int(real.min()), int(real.max())), "rising": _is_rising(real)} if has_values else {}
    if has_values and real.is_floating_point() and role != "parameter":
        sample = real.flatten()[:: -(-real.numel() // _SAMPLE)].float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        mean, std = float(sample.mean()), float(sample.std(correction=0))
        std = min(std, mean / 8) if name.endswith("var") else std  # a variance must stay positive
        return {"mean": float(f"{mean:.3g}"), "std": float(f"{abs(std):.3g}")}
    if role == "input":
        return {}
    if real.numel() and sum(size > 1 for size in real.shape) > 1:
        return {"std": float(f"{math.prod(real.shape[1:] if real.dim() != 3 else real.shape[2:]) ** -0.5:.3g}")}
    return {"mean": float(name.endswith(("weight", "var", "gamma", "scale"))), "std": _SMALL_STD}
