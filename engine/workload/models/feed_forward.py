"""A block's MLP is dense, or a mixture of experts under balanced routing."""

from engine.base.arrays import Layout
from engine.graph.tensor import Tensor
from engine.ops.activation import Activation
from engine.ops.combine import Combine
from engine.ops.functions import GATES
from engine.ops.gemm import Gemm
from engine.ops.heads import Columns, Dispatch
from engine.ops.route import Route
from engine.workload.models.stack import WEIGHT_STD, Stack
from engine.workload.transformer import Experts

_GATED = {activation: gate for gate, activation in GATES.items()}


def _activation(stack: Stack, name: str, up: Tensor) -> Tensor:
    build, model = stack.build, stack.model
    if not model.gated:
        return build.activation(f"{name}.act", up, model.activation)
    function = _GATED[model.activation]
    activated = build.add(Activation, f"{name}.act", (up,), function=function, part="activate")
    return build.add(Activation, f"{name}.gate", (activated, up), function=function, part="multiply")


def dense(stack: Stack, x: Tensor, name: str = "mlp", ffn: int | None = None) -> Tensor:
    model = stack.model
    up = stack.linear(f"{name}.up", x, stack.share(ffn or model.ffn_width) * (2 if model.gated else 1))
    return stack.out_projection(f"{name}.down", _activation(stack, name, up))


def mixture(stack: Stack, x: Tensor, experts: Experts) -> Tensor:
    build, model, choices = stack.build, stack.model, stack.tokens * experts.top_k
    logits = stack.linear("moe.router", x, experts.count, experts.router_bias)
    weights = build.add(
        Route, "moe.route", (logits,),
        top_k=experts.top_k, scoring=experts.scoring, normalise=experts.normalise, scale=experts.scale,
    )  # fmt: skip
    rows = build.add(
        Dispatch, "moe.dispatch", (x,), (choices, model.hidden),
        sequences=stack.tokens, heads=experts.top_k, length=1, body=Columns(model.hidden),
    )  # fmt: skip

    hit, ffn = min(experts.count, choices), stack.share(experts.ffn or model.ffn_width)
    each, fuller = divmod(choices, hit)
    groups = [("moe", range(fuller), each + 1), ("moe.rest", range(fuller, hit), each)]
    outputs = []
    for name, members, m in groups if fuller else [("moe", range(hit), each)]:
        layout = Layout(hit * model.hidden, model.hidden, members.start * model.hidden)
        outputs.append(_experts(stack, name, rows, layout, m, len(members), ffn))
    if hit < experts.count:
        _experts(stack.idle(), "moe.idle", rows, Layout(model.hidden), 1, experts.count - hit, ffn)

    routed = build.add(Combine, "moe.combine", (weights, *outputs))
    return build.residual("moe.sum", _shared(stack, x, experts), routed) if experts.shared_ffn else routed


def _experts(stack: Stack, group: str, x: Tensor, layout: Layout, rows: int, count: int, ffn: int) -> Tensor:
    """Add the MLPs of `count` experts that each take `rows` rows of x."""
    up = _batched(stack, group, "up", x, layout, (rows, count, ffn * (2 if stack.model.gated else 1)), WEIGHT_STD)
    activated, shape = _activation(stack, group, up), (rows, count, stack.model.hidden)
    return _batched(stack, group, "down", activated, Layout(count * ffn, ffn), shape, stack.out_std)


def _batched(
    stack: Stack, group: str, role: str, x: Tensor, layout: Layout, shape: tuple[int, int, int], std: float
) -> Tensor:
    """Add a batched GEMM with a matrix for each expert. `shape` is the output's rows, experts and columns."""
    build, name, (m, experts, n), k = stack.build, f"{group}.{role}", shape, x.shape[-1]
    w = build.weight(f"{name}.weight", (experts, n, k), std)
    y = build.add(
        Gemm, name, (x, w), shape, m=m, n=n, k=k, batch=experts, x=layout, w=Layout(k, n * k), y=Layout(experts * n, n),
        experts=f"{build.layer}.moe.{role}",
    )  # fmt: skip
    return build.bias(name, y, axes=2) if stack.model.bias else y


def _shared(stack: Stack, x: Tensor, experts: Experts) -> Tensor:
    """A gate makes the shared expert a mixture of one."""
    y = dense(stack, x, "moe.shared", experts.shared_ffn)
    if not experts.shared_gate:
        return y
    logit = stack.linear("moe.shared.router", x, 1, bias=False)
    weight = stack.build.add(
        Route, "moe.shared.route", (logit,), top_k=1, scoring="sigmoid", normalise=False, scale=1.0
    )
    return stack.build.add(Combine, "moe.shared.combine", (weight, y))
