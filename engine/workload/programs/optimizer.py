"""This makes the calls of PyTorch's fused optimizers, with their default settings, on the twins of the parameters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from engine.base.training_fields import TrainableFields
from engine.workload.programs.recorder import Recorder
from engine.workload.programs.schema import MAX_TEXT

_ADAMW = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8, "amsgrad": False}
_SGD = {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}


class Optimizer:
    def __init__(self, how: TrainableFields, recorder: Recorder) -> None:
        self._how, self._tape = how, recorder.tape
        self._drawn = {each["storage"]: each for each in recorder.tape.held}
        self._states: list[Any] = []
        """These outlive the step."""

    def state(self, like: Any, name: str, role: str = "optimizer", **drawn: float) -> Any:
        """Return a tensor that exists before the step, and starts as zeros unless it is `drawn` otherwise."""
        with torch._C._DisableTorchDispatch():
            state = torch.empty_like(like, dtype=like.dtype if role == "gradient" else self._dtype(like))
        held = {"storage": self._tape.storage(state), "name": name[-MAX_TEXT:], "role": role, "std": 0.0}
        self._tape.held.append(held | drawn)
        self._states += [state] if role == "optimizer" else []
        return state

    def step(self, parameters: Mapping[str, Any]) -> None:
        """Update the parameters of each dtype together, and let go of their gradients."""
        if self._how.optimizer == "none":
            return
        groups: defaultdict[Any, dict[str, Any]] = defaultdict(dict)
        for name, each in parameters.items():
            groups[each.dtype][name] = each
        for group in groups.values():
            self._update(group)

    def _dtype(self, parameter: Any) -> Any:
        return torch.float32 if self._how.master_weights and parameter.itemsize == 2 else parameter.dtype

    def _update(self, group: Mapping[str, Any]) -> None:
        parameters = weights = list(group.values())
        if has_masters := self._dtype(parameters[0]) != parameters[0].dtype:
            weights = [self.state(each, f"{name}.master", **self._spread(each)) for name, each in group.items()]
        gradients = []
        for each in parameters:
            gradients.append(each.grad.to(weights[0].dtype))
            each.grad = None
        if self._how.optimizer == "sgd":
            torch._fused_sgd_(weights, gradients, [], maximize=False, **_SGD)
        else:
            count = torch.empty((), dtype=torch.float32, device="meta")
            steps = [self.state(count, f"{name}.step") for name in group]
            moments = (
                [self.state(group[name], f"{name}.{kind}") for name in group] for kind in ("exp_avg", "exp_avg_sq")
            )
            torch._foreach_add_(steps, 1)
            torch._fused_adamw_(weights, gradients, *moments, [], steps, maximize=False, **_ADAMW)
        if has_masters:
            torch._foreach_copy_(parameters, weights)

    def _spread(self, parameter: Any) -> dict[str, Any]:
        held = self._drawn[self._tape.storage(parameter)]
        return {key: held[key] for key in ("mean", "std") if key in held}
