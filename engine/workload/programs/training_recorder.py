"""This recorder follows autograd too, and gives each call of the backward pass to the module that caused it."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine.workload.programs import training_on_cuda
from engine.workload.programs.recorder import Recorder
from engine.workload.programs.tape import named_arguments


class TrainingRecorder(Recorder):
    composites, on_cuda = training_on_cuda.COMPOSITES, training_on_cuda.ON_CUDA

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.phase = "forward"
        self.parameter_names: dict[int, str] = {}
        """Each parameter's name is here by its `id`."""
        self.gradients: dict[str, int] = {}
        self._first_nodes, self._makers = [0], [""]
        """Autograd numbers its nodes as it makes them. From each of these numbers on, that module made them."""

    @property
    def module(self) -> str:
        """A module runs during the backward pass only if it is being recomputed."""
        node = torch._C._current_autograd_node()
        if self.modules or node is None:
            return super().module
        if hasattr(node, "variable"):  # it adds to a parameter's gradient, and has no number of its own
            return self.parameter_names.get(id(node.variable), "").rpartition(".")[0]
        return self._makers[bisect_right(self._first_nodes, node._sequence_nr()) - 1]

    def enter(self, path: str) -> None:
        super().enter(path)
        self._note_maker()

    def leave(self, path: str) -> None:
        super().leave(path)
        self._note_maker()

    def unwind(self, path: str) -> None:
        """A checkpoint stops its recomputation with an exception, once it has all that was saved."""
        if self.phase == "backward" and path in self.modules:
            self.leave(path)

    @contextmanager
    def inside(self, path: str) -> Iterator[None]:
        self.enter(path)
        try:
            yield
        except Exception:
            self.unwind(path)
            raise
        self.leave(path)

    @contextmanager
    def recording(self) -> Iterator[None]:
        torch.default_generator.manual_seed(0)  # some models draw the layers to skip on the host
        with torch.inference_mode(False), super().recording(), torch.enable_grad():
            yield

    def _note_maker(self) -> None:
        if self.phase == "forward":
            self._first_nodes.append(torch.autograd._get_sequence_nr())
            self._makers.append(super().module)

    def _composite(self, func: Any, on_cuda: Any, *args: Any, **kwargs: Any) -> Any:
        return on_cuda(named_arguments(func, args, kwargs), self._record)

    def _record(self, func: Any, arguments: dict[str, Any], result: Any = None) -> Any:
        count = len(self.tape.calls)
        returned = super()._record(func, arguments, result)
        if func is torch.ops.aten.detach.default:
            self.tape.views -= 1  # autograd makes these only because it is being watched
        is_recomputed = self.phase == "backward" and (bool(self.modules) or torch.is_grad_enabled())
        for call in self.tape.calls[count:]:
            call |= {"phase": self.phase, "recomputed": is_recomputed}
        return returned
