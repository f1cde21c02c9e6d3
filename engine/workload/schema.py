"""The fields of each kind of workload, and the rules between them."""

import math
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from engine.base.fields import FieldError, Fields, WorkloadFields
from engine.base.values import (
    MAX_GEMMS,
    MAX_LAYERS,
    ActivationName,
    Depth,
    DTypeName,
    Flag,
    GemmActivationName,
    Name,
    Ordered,
    PaddingPair,
    Size,
    SizePair,
    choice,
    keyword,
    parse_epilogue,
    shown,
)
from engine.base.weight_formats import WORKLOAD_DTYPES
from engine.ops.window import Window
from engine.workload.blas_call import suits_pointer_array
from engine.workload.model_fields import REAL_VALUES, ModelFields
from engine.workload.programs.schema import Program
from engine.workload.quantisation import Quantisation
from engine.workload.transformer import LM_HEAD, Transformer


class Mlp(ModelFields):
    kind: Literal["mlp"]
    batch: Size = 1
    widths: Annotated[tuple[Size, ...], Field(min_length=2, max_length=MAX_LAYERS + 1), Ordered]
    activation: ActivationName = "relu"
    bias: Flag = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights:
            raise FieldError("are read for transformers and ResNets, and an mlp's are seeded; remove them", "weights")
        self._check_input(takes_text=False)
        return self


Image = tuple[int, int, int]
"""An image's height, width and channels."""


class _Sliding(Fields):
    type: str
    kernel: SizePair
    stride: SizePair = (1, 1)
    padding: PaddingPair = (0, 0)

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, self.padding)

    def _slide(self, image: Image) -> tuple[int, int]:
        height, width = self.window.positions(*image[:2])
        if min(height, width) < 1:
            raise FieldError(
                f"(spanning {self.window.span[0]}x{self.window.span[1]}) is larger than its padded "
                f"{image[0]}x{image[1]} input; use a smaller kernel, more padding or a larger image",
                "kernel",
            )
        return height, width


class Convolution(_Sliding):
    type: str = "conv"
    out_channels: Size
    dilation: SizePair = (1, 1)
    groups: Size = 1
    bias: Flag = True
    activation: ActivationName = "relu"

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, self.padding, self.dilation)

    def output(self, image: Image) -> Image:
        if image[2] % self.groups or self.out_channels % self.groups:
            raise FieldError(
                f"({self.groups}) must divide the input's channels ({image[2]}) and out_channels ({self.out_channels})",
                "groups",
            )
        return (*self._slide(image), self.out_channels)


class MaxPool(_Sliding):
    stride: SizePair

    def output(self, image: Image) -> Image:
        if any(2 * padding > kernel for padding, kernel in zip(self.padding, self.kernel, strict=True)):
            raise FieldError(f"({shown(list(self.padding))}) must be at most half of the kernel", "padding")
        return (*self._slide(image), image[2])


class Stage(Fields):
    """A ResNet stage: `repeat` residual blocks, of which the first strides. A `basic` block is two 3x3 convolutions."""

    type: str
    out_channels: Size
    stride: SizePair = (1, 1)
    repeat: Depth = 1

    def output(self, image: Image) -> Image:
        return (*Window((3, 3), self.stride, (1, 1)).positions(*image[:2]), self.out_channels)


class Bottleneck(Stage):
    """A ResNet stage whose blocks are 1x1, 3x3 and 1x1 convolutions."""

    width: Size
    groups: Size = 1
    stride_first: Flag = False
    """This says whether the first 1x1 strides, as in the original ResNet, and not the 3x3."""

    def output(self, image: Image) -> Image:
        if self.width % self.groups:
            raise FieldError(f"({self.groups}) must divide width ({self.width})", "groups")
        return super().output(image)


LAYER_TYPES = ("conv", "max_pool", "basic", "bottleneck")


def _typed_layer(layer: Any) -> Any:
    if not isinstance(layer, dict):
        return layer
    try:
        return {**layer, "type": choice(*LAYER_TYPES)(layer.get("type", "conv"))}
    except ValueError as error:
        raise FieldError(str(error), "type") from None


def _layer_tag(layer: Any) -> str:
    return keyword(layer["type"] if isinstance(layer, dict) else getattr(layer, "type", "conv"))


ConvLayer = Annotated[
    Annotated[Convolution, Tag("conv")]
    | Annotated[MaxPool, Tag("max_pool")]
    | Annotated[Stage, Tag("basic")]
    | Annotated[Bottleneck, Tag("bottleneck")],
    Discriminator(_layer_tag),
    BeforeValidator(_typed_layer),
]


class ConvNet(ModelFields):
    kind: Literal["conv"]
    batch: Size = 1
    image: SizePair
    channels: Size = 3
    layers: Annotated[tuple[ConvLayer, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    task_head: Annotated[str, BeforeValidator(choice("none", "classifier"))] = "none"
    classes: Size | None = None

    @property
    def residual_blocks(self) -> int:
        return sum(layer.repeat for layer in self.layers if isinstance(layer, Stage))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        image = (*self.image, self.channels)
        for index, layer in enumerate(self.layers):
            try:
                image = layer.output(image)
            except FieldError as error:
                raise FieldError(str(error), "layers", index, *error.path) from None
        if self.residual_blocks > MAX_LAYERS:
            raise FieldError(f"hold {self.residual_blocks:,} blocks; the limit is {MAX_LAYERS:,}", "layers")
        self._check_head(self.task_head, {"classifier": "classes"})
        self._check_input(takes_text=False)
        return self


class GemmRow(Fields):
    """A row computes `activation(x @ w.T + bias) + residual`, `batch` times."""

    name: Name | None = None
    m: Size
    n: Size
    k: Size
    batch: Size = 1
    pointer_array: Flag | None = None
    trans_x: Flag = False
    trans_w: Flag = False
    bias: Flag = False
    activation: GemmActivationName = "none"
    residual: Flag = False
    dtype: DTypeName | None = None
    count: Size = 1
    group: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _spell_out_epilogue(cls, data: Any) -> Any:
        """Replace `epilogue: bias+gelu` with the fields that it is short for."""
        if not isinstance(data, dict) or "epilogue" not in data:
            return data
        try:
            fields = parse_epilogue(data["epilogue"])
        except ValueError as error:
            raise FieldError(str(error), "epilogue") from None
        if repeated := [name for name in fields if name in data]:
            raise FieldError(f"and {repeated[0]} both set the {repeated[0]}; keep one of them", "epilogue")
        return {key: value for key, value in data.items() if key != "epilogue"} | fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.activation == "swiglu" and self.n % 2:
            raise FieldError(f"({self.n}) must be even for swiglu: it counts the gate's rows and the up rows", "n")
        if self.pointer_array and not suits_pointer_array(self.m, self.n, self.k):
            message = f"needs m x n to be a multiple of {math.gcd(self.k, 8)} at this k, for cuBLAS's alignment"
            raise FieldError(message, "pointer_array")
        return self


GEMM_COLUMNS = (*GemmRow.model_fields, "epilogue")


class GemmList(WorkloadFields):
    kind: Literal["gemm"]
    gemms: Annotated[tuple[GemmRow, ...], Field(min_length=1, max_length=MAX_GEMMS, fail_fast=True)]


Workload = Transformer | Mlp | ConvNet | GemmList | Program
KINDS: dict[str, type[Workload]] = {
    "transformer": Transformer,
    "mlp": Mlp,
    "conv": ConvNet,
    "gemm": GemmList,
    "program": Program,
}


def has_lm_head(workload: Workload) -> bool:
    return isinstance(workload, Transformer) and workload.task_head == "lm"


def own_quantisation(workload: Workload) -> Quantisation | None:
    return workload.own_quantisation if isinstance(workload, Transformer) else None


def quantises_head(workload: Workload) -> bool:
    """Return whether `step_dtypes` quantises the LM head, which the model's own dtype never does."""
    named = [dtype for pattern, dtype in workload.step_dtypes or () if fnmatchcase(LM_HEAD, pattern)]
    return has_lm_head(workload) and bool(named and WORKLOAD_DTYPES[named[-1]].scales)


def with_dtype(workload: Workload, dtype: str) -> Workload:
    """Return the workload in one dtype, whatever its rows or steps ask for. A quantised LM head stays so if it can."""
    if isinstance(workload, GemmList):
        rows = tuple(row.model_copy(update={"dtype": None}) for row in workload.gemms)
        return workload.model_copy(update={"dtype": dtype, "gemms": rows})
    step_dtypes = ((LM_HEAD, dtype),) if WORKLOAD_DTYPES[dtype].scales and quantises_head(workload) else None
    return workload.model_copy(update={"dtype": dtype, "step_dtypes": step_dtypes})


def without_real_values(workload: Workload) -> Workload:
    """Return the workload with seeded weights and a seeded input, so that it reads no file."""
    return workload.model_copy(update=dict.fromkeys(REAL_VALUES)) if isinstance(workload, ModelFields) else workload


def with_precision_of(typed: Workload, sized: Workload) -> Workload:
    """Return one copy of a workload in the dtypes and the accumulation of another."""
    names = type(typed).model_fields.keys() & {"dtype", "step_dtypes", "accumulate", "group_size", "quantisation"}
    fields = {name: getattr(typed, name) for name in names}
    if isinstance(typed, GemmList) and isinstance(sized, GemmList):
        pairs = zip(sized.gemms, typed.gemms, strict=True)
        fields["gemms"] = tuple(row.model_copy(update={"dtype": other.dtype}) for row, other in pairs)
    return sized.model_copy(update=fields)
