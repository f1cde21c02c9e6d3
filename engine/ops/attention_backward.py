"""Attention's backward pass is seven ops, which cuDNN runs as one step.

They are the scores and their softmax again, the GEMMs for the gradients of V and of the weights, the softmax's own
gradient, and the GEMMs for the gradients of K and Q. The step can take in two copies as well. One, after the softmax,
splits the output's gradient into heads. The other, at the end, packs the three gradients into their projection's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_float, c_int
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, Self, cast

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, Layout, blocks, rms
from engine.cuda.launch import Launch, Operand
from engine.graph.fusion_group import FusionGroup
from engine.graph.op import Op, OutputBlock
from engine.graph.tensor import Shape, Tensor
from engine.graph.work import Work, group_work, streaming_work
from engine.ops.attention import Attention, Strided, heads_in
from engine.ops.gemm import Gemm
from engine.ops.rows import row_launch
from engine.ops.scatter import Scatter

BACKWARD_OPS = 7
_SPLIT_PLACE = 2


def without_gradient_split(ops: Sequence[Op]) -> Sequence[Op]:
    """Return the ops without the copy that splits the output's gradient into heads."""
    has_split = len(ops) > _SPLIT_PLACE and isinstance(ops[_SPLIT_PLACE], Scatter)
    return (*ops[:_SPLIT_PLACE], *ops[_SPLIT_PLACE + 1 :]) if has_split else ops


@dataclass(frozen=True, kw_only=True)
class SoftmaxGrad(Op):
    """`roles` names the inputs. Only the fused kernel reads attention's `output`.

    With sinks, the side output has each token's term of each sink's gradient.
    """

    kind = "softmax"
    anchor_rank = 5
    is_checked_whole = False
    forward: Attention = field(repr=False)

    @classmethod
    def shape(cls, inputs: Sequence[Tensor], fields: Mapping[str, Any]) -> Shape:
        return inputs[0].shape

    @property
    def label(self) -> str:
        return "softmax_grad"

    @property
    def roles(self) -> dict[str, Tensor]:
        softmax = self.forward.softmax
        optional = (("scores",) if softmax.softcap else ()) + (("sinks",) if softmax.sinks else ())
        return dict(zip(("gradient", "weights", "log_sums", "output", *optional), self.inputs, strict=True))

    def elements_read(self) -> tuple[int, ...]:
        return tuple(0 if role == "output" else tensor.size for role, tensor in self.roles.items())

    def reference(self, lib: ArrayLibrary, *arrays: Array) -> Array:
        return self._rows(lib, dict(zip(self.roles, arrays, strict=True)))

    def _rows(self, lib: ArrayLibrary, given: Mapping[str, Array]) -> Array:
        dy, weights, cap = given["gradient"], given["weights"], self.forward.softmax.softcap
        dx = weights * (dy - (dy * weights).sum(axis=-1, keepdims=True))
        return dx * (1 - lib.xp.tanh(given["scores"] / cap) ** 2) if cap else dx

    def all_references(self, lib: ArrayLibrary, *arrays: Array) -> Sequence[Array]:
        given = dict(zip(self.roles, arrays, strict=True))
        if not self.side_outputs:
            return [self._rows(lib, given)]
        return self._rows(lib, given), self._sink_terms(lib, given, (given["gradient"] * given["weights"]).sum(axis=-1))

    def _sink_terms(self, lib: ArrayLibrary, given: Mapping[str, Array], means: Array) -> Array:
        by_head = (-1, self.forward.softmax.heads, self.output.shape[1])
        shares = lib.xp.exp(given["sinks"].astype(means.dtype)[:, None] - given["log_sums"].reshape(by_head))
        return (-shares * means.reshape(by_head)).swapaxes(1, 2).reshape(self.side_outputs[0].shape)

    def can_run_in_place(self, group: FusionGroup) -> bool:
        return len(group.ops) == 1

    def group_kind(self, group: FusionGroup) -> str:
        return "attention" if len(group.ops) > 1 else self.kind

    def useful_flops(self, group: FusionGroup) -> int:
        return self.forward.softmax.useful_flops(group)

    def bytes_read_twice(self, group: FusionGroup) -> int:
        """Q and K each go into two GEMMs. One more read stands for the output, which no op counts: the second of its
        gradient, or where a copy reads that once, as much of Q and K."""
        if len(group.ops) == 1:
            return 0
        q, k, _, output = (math.prod(part.shape) for part in self.forward.parts)
        return self.dtype.nbytes((max(0, q + k - output * (len(group.ops) - len(without_gradient_split(group.ops)))),))

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        if len(group.ops) > 1:
            yield from AttentionBackward.of(group.ops).output_blocks(lib, group, inputs, outputs)
            return
        given, keys, means = dict(zip(self.roles, inputs, strict=True)), self.output.shape[-1], []
        for part in blocks(self.output.size // keys, BLOCK_ELEMENTS // keys):
            names = given.keys() & {"gradient", "weights", "scores"}
            rows = {role: given[role].reshape(-1, keys)[part].astype("float64") for role in names}
            products = rows["gradient"] * rows["weights"]
            means.append(products.sum(axis=-1))
            yield OutputBlock(outputs[0].reshape(-1, keys)[part], self._rows(lib, rows), rms(products))
        if self.side_outputs:
            yield OutputBlock(outputs[1], self._sink_terms(lib, given, lib.xp.concatenate(means)))

    def work(self, group: FusionGroup) -> Work:
        call, softmax = self.forward, self.forward.softmax
        if len(group.ops) == 1:
            return streaming_work(group, "softmax", self.output.shape[-1], function="tanh" if softmax.softcap else "")
        sequences, heads, queries, width = call.q.shape
        return group_work(
            group, "attention_backward", queries, call.k.shape[2], k=(width + call.v.shape[3]) // 2,
            batch=sequences * heads, bias=int(softmax.biased), group=call.group, visible=softmax.visible_share,
        )  # fmt: skip

    def launch(self, group: FusionGroup) -> Launch:
        softmax, roles = self.forward.softmax, self.roles
        read = (group.operand(roles.get(role)) for role in ("gradient", "weights", "log_sums", "scores", "sinks"))
        written = (Operand(len(self.inputs)), Operand(len(self.inputs) + 1) if self.side_outputs else None)
        constants = (c_int(self.output.shape[1]), c_int(softmax.heads), c_float(softmax.softcap or 0))
        return row_launch(
            "softmax_grad", group, (*read, *written), constants,
            CAPPED=bool(softmax.softcap), SINKS=bool(self.side_outputs),
        )  # fmt: skip


class HeadsOf(NamedTuple):
    """This is where the heads lie in one tensor."""

    tensor: Tensor
    place: Strided


@dataclass(frozen=True)
class AttentionBackward:
    forward: Attention
    heads: Mapping[str, HeadsOf]
    """The operands and results go by cuDNN's names: q, k, v, o, dO, and dQ, dK and dV."""
    log_sums: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, with_copies: Sequence[Op]) -> Self:
        ops = without_gradient_split(with_copies)
        scores, _, dv, dp, _, dk, dq = cast("Sequence[Gemm]", ops[:BACKWARD_OPS])
        softmax, middle = ops[1], cast("SoftmaxGrad", ops[4])
        call = middle.forward

        def like(part: Strided, tensor: Tensor, gemm_layout: Layout) -> HeadsOf:
            return HeadsOf(tensor, heads_in(gemm_layout, part.shape, call.k.shape[1]))

        heads = {
            "q": HeadsOf(scores.inputs[0], call.q),
            "k": HeadsOf(scores.inputs[1], call.k),
            "v": HeadsOf(dp.inputs[1], call.v),
            "o": HeadsOf(middle.roles["output"], call.output),
            "dO": like(call.output, dp.inputs[0], dp.x),
            "dQ": like(call.q, dq.output, dq.y),
            "dK": like(call.k, dk.output, dk.y),
            "dV": like(call.v, dv.output, dv.y),
        }
        if len(ops) < len(with_copies):
            heads["dO"] = HeadsOf(with_copies[_SPLIT_PLACE].inputs[0], call.output)
        for packed in ops[BACKWARD_OPS:]:
            heads |= {f"d{name.upper()}": HeadsOf(packed.output, heads[name].place) for name in "qkv"}
        return cls(call, heads, middle.roles["log_sums"], softmax.inputs[1] if call.softmax.biased else None)

    def is_packed_by(self, scatter: Scatter) -> bool:
        """Tell whether Q, K and V fill one tensor, and the op does no more than put their gradients in their places."""
        operands, results = ([self.heads[name] for name in names] for names in (("q", "k", "v"), ("dQ", "dK", "dV")))
        return (
            len({each.tensor.name for each in operands}) == 1
            and sum(math.prod(each.place.shape) for each in operands) == scatter.output.size
            and sorted(each.name for each in scatter.inputs) == sorted(each.tensor.name for each in results)
        )

    def output_blocks(
        self, lib: ArrayLibrary, group: FusionGroup, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Iterator[OutputBlock]:
        """Yield the gradients of one KV head at a time. As in the kernel, a row's mean comes from the stored output."""
        call, arrays = (
            self.forward,
            dict(zip((t.name for t in (*group.inputs, *group.outputs)), (*inputs, *outputs), strict=True)),
        )
        views = {name: place.view(lib, arrays[tensor.name]) for name, (tensor, place) in self.heads.items()}
        (sequences, heads, queries, _), (_, kv_heads, keys, _) = call.q.shape, call.k.shape
        extras = [arrays[self.bias.name]] if self.bias else []
        together = max(1, BLOCK_ELEMENTS // (call.group * queries * keys))
        for sequence, kv in product(range(sequences), blocks(kv_heads, together)):
            k, v = (views[name][sequence, kv, None].astype("float64") for name in "kv")
            own, dk, dv, squares = slice(kv.start * call.group, kv.stop * call.group), 0.0, 0.0, 0.0
            parts = blocks(queries, BLOCK_ELEMENTS // keys)
            for head, row in product([own] if together > 1 else blocks(own.stop, 1)[own.start :], parts):
                q, o, do = (views[name][sequence, head, row].astype("float64") for name in ("q", "o", "dO"))
                q, o, do = (each.reshape(len(k), -1, *each.shape[1:]) for each in (q, o, do))
                softmax = call.softmax.from_row((sequence * heads + head.start) * queries + row.start)
                weights = softmax.reference(lib, call.scale * (q @ k.swapaxes(2, 3)), *extras)
                terms = call.scale * weights * (do @ v.swapaxes(2, 3) - (do * o).sum(axis=-1, keepdims=True))
                dk, dv = dk + (terms.swapaxes(2, 3) @ q).sum(axis=1), dv + (weights.swapaxes(2, 3) @ do).sum(axis=1)
                squares += (rms(terms) * rms(q)) ** 2 * math.prod(q.shape[1:3])
                stored = views["dQ"][sequence, head, row]
                yield OutputBlock(stored, (terms @ k).reshape(stored.shape), rms(terms) * rms(k) * math.sqrt(keys))
            yield OutputBlock(views["dK"][sequence, kv], dk, math.sqrt(squares))
            yield OutputBlock(views["dV"][sequence, kv], dv)
