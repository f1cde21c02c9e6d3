"""A calibration draws PyTorch's kernels by recording a few lines at a time, with random sizes and layouts."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import torch
from torch.nn import functional

from engine.ops.aten.call import TorchCall
from engine.workload.programs.graph import program_graph
from engine.workload.programs.record import record
from engine.workload.programs.recorder import Recorder
from engine.workload.programs.schema import Program

MOST_BYTES = 288 << 20
GROUP_ENDS = "group_ends"
"""An input of this name has the rising offsets of a grouped GEMM."""
_MOST_ELEMENTS = 1 << 26
_MOST_FLOPS = {16: 4e11, 32: 6e10}
_LINES_AT_ONCE = 60

_UNARY = (
    *(torch.relu, torch.neg, functional.hardswish, functional.relu6, torch.relu_, torch.square, torch.clone),
    *(functional.gelu, functional.gelu, functional.silu, functional.silu, torch.sigmoid, torch.tanh, torch.exp),
    *(torch.rsqrt, torch.cos, functional.softplus, torch.zeros_like),
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: functional.silu(x, inplace=True),
    lambda x: x * 0.5,
    lambda x: x + 1,
    lambda x: x**3,
)
_BINARY = (torch.add, torch.add, torch.mul, torch.mul, torch.div, torch.Tensor.add_)


def torch_programs(seed: str) -> Iterator[Program]:
    """Yield programs without end. Their calls stand alone, and none makes a model."""
    random = Random(seed)

    def run(recorder: Recorder) -> None:
        for line in random.choices(list(_SHARES), list(_SHARES.values()), k=_LINES_AT_ONCE):
            line(Lines(random, recorder))

    while True:
        fields = record(lambda recorder: partial(run, recorder), "calibration").fields
        yield Program.model_validate(fields)


def affordable_calls(program: Program) -> list[TorchCall]:
    calls = (op for op in dict.fromkeys(program_graph(program).ops) if isinstance(op, TorchCall))
    return [
        op
        for op in calls
        if max(each.base.nbytes for each in (*op.inputs, *op.results)) <= MOST_BYTES
        and op.flops <= _MOST_FLOPS.get(op.dtype.bits, 0)
    ]


class Lines:
    """Each public method makes the calls of a few lines that models often have."""

    def __init__(self, random: Random, recorder: Recorder) -> None:
        self._random, self._tape, self._choice = random, recorder.tape, random.choice
        self._dtype = random.choice((torch.bfloat16,) * 3 + (torch.float16,) * 2 + (torch.float32,) * 2)

    def pointwise(self) -> None:
        x = self._rows()
        self._choice(_UNARY)(x)
        self._choice(_BINARY)(x, torch.empty_like(x))
        x.to(torch.bfloat16 if x.itemsize == 4 else torch.float32)

    def broadcast(self) -> None:
        x = self._rows()
        self._choice(_BINARY)(x, self._weight(x.shape[1]))
        self._choice(_BINARY)(x, self._tensor(len(x), 1))
        if self._chance(0.3):
            torch.mul(x, self._tensor(*self._choice((x.shape, x.shape[1:], (len(x), 1))), dtype=torch.float32))

    def halves(self) -> None:
        x = self._rows()
        gate, up = x[:, : x.shape[1] // 2], x[:, -(x.shape[1] // 2) :]
        self._choice((functional.gelu, functional.silu, torch.clone))(gate) * up

    def heads(self) -> None:
        x = self._heads()
        angles, half = self._tensor(1, 1, *x.shape[2:]), x.shape[3] // 2
        match self._random.randrange(5):
            case 0 | 1:
                x * angles + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * angles
            case 2:
                x.contiguous().transpose(1, 2).contiguous()
                self._choice((torch.Tensor.contiguous, lambda each: each * 0.5))(x.transpose(2, 3))
            case 3:
                x[:, : -(-x.shape[1] // 4), None].expand(-1, -1, 4, -1, -1).contiguous()
                torch.cat(self._choice(([x.new_empty(0), x], [x.contiguous(), x[:, :, :1]])), dim=2)
            case 4:
                part = x.shape[3] // self._choice((2, 4))
                torch.cat((x[..., :part] * angles[..., :part], x[..., part:]), dim=-1)
                torch.cat((x[:, :1, 0], x[:, :, 0]), dim=1)

    def scores(self) -> None:
        heads, keys = self._choice((3, 4, 8, 12, 16, 32)), self._length()
        queries = self._choice((keys, keys, keys, 1))
        x = self._tensor(self._count(heads * queries * keys), heads, queries, keys)
        mask_shape = self._choice(((len(x), 1, 1, keys), (1, heads, queries, keys), (len(x), 1, queries, keys)))
        if self._chance(0.3):
            torch.where(self._tensor(*mask_shape, dtype=torch.bool), x, self._tensor())
        else:
            x + self._tensor(*mask_shape)
        x.softmax(-1)

    def positions(self) -> None:
        length = self._length()
        places = torch.arange(length, device="meta")
        distances = places[:, None] - places
        (distances.abs() < 8) & (distances >= 0)
        places.cumsum(0).float()
        (distances > 0).all()
        self._tensor(length, length).tril()

    def reductions(self) -> None:
        x = self._rows()
        self._choice((torch.mean, torch.mean, torch.mean, torch.sum, torch.amax, torch.var, torch.argmax))(x, -1)
        if self._chance(0.15):
            self._choice((torch.sum, lambda each: each.mean(0), lambda each: each.softmax(-1)))(x)

    def routing(self) -> None:
        tokens, width = self._size(1, 16384), self._width()
        scores, top = self._tensor(tokens, self._choice((8, 16, 32, 64, 128, 256))), self._choice((1, 2, 4, 8))
        scores.softmax(-1).topk(top)
        order = self._indices(tokens, tokens * top)
        order.sort()
        rows = self._tensor(tokens, width)[order]
        rows.view(tokens, top, width).sum(1)
        self._tensor(tokens, width).index_add_(0, order, rows)
        scores.cumsum(-1)
        scores.gather(1, self._indices(scores.shape[1], tokens, top))

    def experts(self) -> None:
        self._dtype, count = torch.bfloat16, self._choice((4, 8, 8, 16, 32, 64, 128))
        rows, k, n = self._size(8, 65536, 8), self._size(256, 4096, 128), self._size(256, 8192, 128)
        ends = self._indices(rows + 1, count, name=GROUP_ENDS, dtype=torch.int32)
        torch._grouped_mm(self._tensor(rows, k), self._weight(count, n, k).transpose(1, 2), ends)

    def lookup(self) -> None:
        width = self._choice((self._width(), self._width(), self._size(3, 32)))
        count = self._size(2, 32768)
        functional.embedding(self._indices(count, self._count(width)), self._weight(count, width))

    def norms(self) -> None:
        x = self._rows()
        gain = self._weight(x.shape[1])
        if self._chance(0.75):
            functional.layer_norm(x, gain.shape, gain, self._weight(x.shape[1]))
        else:
            functional.rms_norm(x, gain.shape, gain)

    def image_norms(self) -> None:
        x = self._image()
        vectors = [self._weight(x.shape[1]) for _ in range(4)]
        functional.batch_norm(x, *vectors)
        if self._chance(0.6):
            functional.group_norm(x, math.gcd(x.shape[1], self._choice((32, 32, 32, 8, 1))), *vectors[:2])

    def image_pointwise(self) -> None:
        x = self._image()
        x.add_(self._weight(x.shape[1], 1, 1))
        x * x.mean((2, 3), keepdim=True)
        if self._chance(0.5):
            x + (x.contiguous(memory_format=torch.channels_last) if x.is_contiguous() else x.contiguous())
        if self._chance(0.15):
            x.mean(1, keepdim=True)

    def image_moves(self) -> None:
        x = self._image()
        match self._random.randrange(5):
            case 0 | 1:
                narrow, count = x[:, : self._choice((x.shape[1], 32))], self._choice((1, 1, 2, 3, 8, 16))
                torch.cat([x, *(torch.empty_like(narrow) for _ in range(count))], dim=1)
            case 2:
                functional.pad(x, (0, 1, 0, 1))
            case _:
                window, count = self._choice((7, 8, 12)), self._choice((1, 2, 4, 8))
                x = self._tensor(
                    self._count(x.shape[1] * (window * count) ** 2), count, window, count, window, x.shape[1]
                )
                x.transpose(2, 3).contiguous()
                x.flatten(3, 4).flatten(1, 2).roll((3, 3), (1, 2))

    def resampling(self) -> None:
        x = self._image()
        match self._random.randrange(6):
            case 0 | 1:
                functional.max_pool2d(x, *self._choice(((3, 2, 1), (2, 2, 0), (3, 1, 1))))
            case 2:
                functional.avg_pool2d(x, *self._choice(((2, 2, 0), (3, 1, 1))))
            case 3:
                functional.adaptive_avg_pool2d(x, self._choice((2, 7)))
            case _:
                functional.interpolate(x, scale_factor=2, mode=self._choice(("nearest", "nearest", "bilinear")))

    def convolution(self) -> None:
        x = self._image()
        channels, side = x.shape[1], self._choice((1, 1, 1, 3, 3, 3, 3, 2, 5))
        factor = self._choice((1, 1, 1, 2, 0.5, 4, 0.25, 6, 1 / 6) if side == 1 else (1, 1, 1, 1, 2, 0.5))
        out = self._channels() if self._chance(0.2) else max(8, int(channels * factor) // 8 * 8)
        stride = 2 if side == 2 or self._chance(0.15) else 1
        self._convolve(x, out, side, stride)

    def grouped_convolution(self) -> None:
        width = self._choice((4, 8, 8, 16, 16, 24, 32, 48, 64, *[self._size(40, 272, 8)] * 4))
        groups = self._choice((32 if width <= 64 else self._size(2, 16), max(2, self._channels() // width)))
        self._convolve(self._image(width * groups), width * groups, 3, self._choice((1, 1, 1, 2)), groups)

    def stem(self) -> None:
        side, stride = self._choice(((7, 2), (7, 2), (3, 2), (3, 2), (3, 1), (4, 4), (4, 4), (16, 16), (14, 14)))
        pixels = self._choice((224, 224, 256, 288, 384, self._size(32, 512)))
        x = self._image(self._choice((3, 3, 3, 3, 4)), pixels)
        out = self._size(384, 1280, 64) if side > 7 else self._choice((16, 32, 64, 96, 128, self._size(16, 320, 8)))
        self._convolve(x, out, side, stride)

    def squeeze_and_excite(self) -> None:
        images, channels = self._size(1, 256), self._channels()
        narrow = self._choice((self._size(4, 160), self._size(4, 160, 2), self._size(8, 640, 8)))
        self._convolve(self._tensor(images, channels, 1, 1), narrow, 1, 1)
        self._convolve(self._tensor(images, narrow, 1, 1), channels, 1, 1)

    def ragged_convolution(self) -> None:
        channels = self._size(10, 600, self._choice((1, 2, 2, 4)))
        out = self._choice((channels, self._channels(), self._size(10, 600, 2)))
        self._convolve(self._image(channels), out, self._choice((1, 1, 1, 3)), 1)

    def rare_convolution(self) -> None:
        match self._random.randrange(4):
            case 0:
                self._convolve(self._image(), self._choice((3, 4, self._size(2, 200))), self._choice((1, 3)), 1)
            case 1:
                x, side = self._image(), self._choice((2, 4))
                functional.conv_transpose2d(x, self._weight(x.shape[1], self._channels(), side, side), stride=2)
            case _:
                channels, length, side = self._size(64, 2048, 16), self._size(200, 8000), self._choice((1, 3, 3, 4))
                x, is_depthwise = self._tensor(self._count(channels * length), channels, length), self._chance(0.25)
                weight = (
                    self._weight(channels, 1, side) if is_depthwise else self._weight(self._width(), channels, side)
                )
                functional.conv1d(x, weight, None, self._choice((1, 2)), 1, 1, channels if is_depthwise else 1)

    def depthwise(self) -> None:
        x = self._image()
        self._convolve(x, x.shape[1], self._choice((3, 3, 5, 7)), self._choice((1, 1, 1, 2)), x.shape[1])

    def attention(self) -> None:
        query = self._heads() if self._chance(0.95) else self._tensor(self._size(1, 8), 1, self._length(), 512)
        (sequences, heads, queries, width), keys = query.shape, self._choice((query.shape[2],) * 4 + (self._length(),))
        kv_heads = (
            heads if self._dtype.itemsize == 4 or width > 256 else self._choice((heads, heads, math.gcd(heads, 2)))
        )
        key, value = (self._tensor(sequences, keys, kv_heads, width).transpose(1, 2) for _ in range(2))
        mask_shape = self._choice((None, None, None, (sequences, 1, queries, keys), (1, heads, queries, keys)))
        mask, is_causal = self._tensor(*mask_shape) if mask_shape else None, not mask_shape and self._chance(0.5)
        functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal and keys == queries, enable_gqa=kv_heads < heads
        )

    def linear(self) -> None:
        k = self._width()
        n = self._choice((self._width(), k, k, 3 * k, 4 * k, max(8, k // 4)))
        x = self._tensor(self._choice((self._size(1, 100_000), self._length() * self._size(1, 128))), k)
        weight = self._weight(k, n).t() if self._chance(0.15) else self._weight(n, k)
        functional.linear(x, weight, self._weight(n) if self._chance(0.55) else None)

    def products(self) -> None:
        x = self._heads()[: self._size(1, 512)].contiguous()
        if x.numel() // x.shape[3] * x.shape[2] <= _MOST_ELEMENTS:
            (x @ torch.empty_like(x).transpose(2, 3)) @ x

    def _convolve(self, x: Any, out: int, side: int, stride: int, groups: int = 1) -> None:
        weight = self._weight(out, x.shape[1] // groups, side, side, is_channels_last=not x.is_contiguous())
        bias = self._weight(out) if groups == x.shape[1] and self._chance(0.4) else None
        functional.conv2d(x, weight, bias, stride, 0 if side == stride else side // 2, 1, groups)

    def _chance(self, share: float) -> bool:
        return self._random.random() < share

    def _size(self, least: int, most: int, multiple: int = 1) -> int:
        return multiple * max(1, round(least * (most / least) ** self._random.random() / multiple))

    def _count(self, each: int) -> int:
        """Draw how many parts of this size a tensor has. Large tensors matter more, so they are likelier."""
        elements = self._size(1 << (8 if self._chance(0.25) else 19), _MOST_ELEMENTS)
        count = max(1, elements // each)
        return 1 << (count.bit_length() - 1) if self._chance(0.6) else count

    def _width(self) -> int:
        return self._choice((64, 96, 128, 160, 192, 256, 384)) * self._choice((1, 2, 3, 4, 4, 6, 8, 8, 16))

    def _length(self) -> int:
        return self._choice((self._size(16, 4096), 1 << self._random.randint(5, 12), self._size(7, 32) ** 2))

    def _channels(self) -> int:
        return self._choice((self._size(16, 2048, 8), 1 << self._random.randint(5, 11), self._size(64, 2560, 32)))

    def _tensor(self, *shape: int, dtype: Any = None) -> Any:
        return torch.empty(shape, dtype=dtype or self._dtype, device="meta")

    def _rows(self) -> Any:
        width = self._size(8, 60_000) if self._chance(0.12) else self._width()
        return self._tensor(self._count(width), width)

    def _heads(self) -> Any:
        """Return heads as a projection leaves them, with the axes [sequence, head, position, width]."""
        heads, length = self._choice((2, 4, 6, 8, 12, 16, 32)), self._length()
        width = self._choice((32, 40, 64, 64, 64, 80, 128, 128, 256))
        return self._tensor(self._count(2 * heads * length * width), length, heads, width).transpose(1, 2)

    def _image(self, channels: int | None = None, side: int | None = None) -> Any:
        """The deeper a layer, the more channels and the fewer pixels it has."""
        channels = channels or self._channels()
        if side is None:
            level = min(5, max(0, round(math.log2(self._size(1200, 60_000) / channels / 7))))
            side = self._choice((7, 7, 7, 8, 8, self._size(5, 12))) << level
        batch = self._batch(channels * side * side)
        if self._chance(0.45):
            return self._tensor(batch, side, side, channels).permute(0, 3, 1, 2)
        return self._tensor(batch, channels, side, side)

    def _batch(self, each: int) -> int:
        """Draw how many images of this size go together."""
        return min(256, self._count(each))

    def _weight(self, *shape: int, is_channels_last: bool = False) -> Any:
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        weight = torch.empty(shape, dtype=self._dtype, device="meta", memory_format=layout)
        self._tape.held.append({"storage": self._tape.storage(weight), "name": "weight", "role": "parameter"})
        return weight

    def _indices(self, limit: int, *shape: int, name: str = "indices", dtype: Any = torch.int64) -> Any:
        indices = self._tensor(*shape, dtype=dtype)
        fields = {"name": name, "role": "input", "bounds": (0, limit - 1)}
        self._tape.held.append({"storage": self._tape.storage(indices), **fields})
        return indices


_SHARES: dict[Callable[[Lines], None], float] = {
    Lines.pointwise: 3,
    Lines.broadcast: 1,
    Lines.halves: 0.4,
    Lines.heads: 1.6,
    Lines.scores: 1.2,
    Lines.positions: 0.1,
    Lines.reductions: 2.5,
    Lines.routing: 0.4,
    Lines.experts: 1.2,
    Lines.lookup: 0.5,
    Lines.norms: 3,
    Lines.image_norms: 4,
    Lines.image_pointwise: 1.2,
    Lines.image_moves: 1.6,
    Lines.resampling: 3,
    Lines.convolution: 28,
    Lines.grouped_convolution: 4,
    Lines.stem: 4,
    Lines.squeeze_and_excite: 1.5,
    Lines.ragged_convolution: 2,
    Lines.rare_convolution: 2,
    Lines.depthwise: 10,
    Lines.attention: 4,
    Lines.linear: 15,
    Lines.products: 1.2,
}
