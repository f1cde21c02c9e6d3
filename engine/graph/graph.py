"""A graph has its ops in the order in which they run."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from engine.base.arrays import Array
from engine.base.dtypes import FULL_SUMS, DType
from engine.base.weight_codes import Codes
from engine.base.weight_formats import GEMM_DTYPES, WeightFormat
from engine.graph.op import Op
from engine.graph.ranks import Ranks
from engine.graph.tensor import Tensor


@dataclass
class Deployment:
    """A deployment has what serving a transformer involves beyond the graph's ops."""

    tokens: int | None = None
    """One pass takes in this many tokens."""
    layer_cache_bytes: Counter[str] = field(default_factory=Counter)
    idle_ops: list[Op] = field(default_factory=list)
    """The pass skips these ops but holds their weights, as with experts without tokens or an encoder that has run."""
    embedding: Tensor | None = None
    """No op reads the token embedding. It has the name of the LM head's weight if the two are tied."""
    excess_flops: float = 0.0
    """Its experts give this rank so many more FLOPs than the mean rank has."""
    parameters: int | None = None
    """The whole model has this many parameters, with tied ones counted once."""
    idle_bytes: int = 0
    """A recorded module holds these bytes of parameters and buffers that the pass does not read."""

    @property
    def cache_bytes(self) -> int:
        return self.layer_cache_bytes.total()


class RealCodes(NamedTuple):
    form: WeightFormat
    read: Callable[[], Codes | None]
    """It gives None if the codes do not lie in the format's own blocks."""

    def are_in(self, dtype: DType) -> bool:
        fields = attrgetter("levels", "bits", "block", "has_zero_points")
        return isinstance(dtype, WeightFormat) and fields(dtype) == fields(self.form)


@dataclass(frozen=True, eq=False)
class Graph:
    ops: tuple[Op, ...]
    seed: int
    notes: tuple[str, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    """These tensors stay intact until the pass ends. A list of GEMMs has none."""
    is_model: bool = True
    """A list of GEMMs is no model. Its layers are independent, and never run as one pass."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """A layer that is called more than once has its number of calls here."""
    deployment: Deployment = field(default_factory=Deployment)
    convolutions: tuple[Op, ...] = ()
    """Each convolution is here as one op, named after the GEMM that computes it among `ops`."""
    real_values: Mapping[str, Callable[[], Array]] = field(default_factory=dict)
    """A source with real values has a reader here by name. Each call reads afresh, into float32 or float64."""
    real_codes: Mapping[str, RealCodes] = field(default_factory=dict)
    """A weight whose real values are quantised already is here too."""
    precision: "Precision | None" = None
    """This is None if each GEMM is in the dtype of its activations, and sums in fp32."""
    recording: "Recording | None" = None
    """Only the graph of a recorded program has this."""
    training: "Training | None" = None
    """Only the graph of a training step has this. Its `counts` give the micro-batches to all but the optimizer."""
    split: "Split | None" = None
    """Only the graph of one rank of several has this."""

    @property
    def all_stages(self) -> "Graph":
        """Return the graph as it was before the pipeline's cuts and the gradients' collectives."""
        return self.split.all_stages if self.split else self

    @property
    def plain(self) -> "Graph":
        return self.precision.plain if self.precision else self

    @property
    def eager(self) -> "Graph | None":
        """Return the graph as PyTorch runs it, if it is a recorded program's."""
        return (self.recording.eager or self) if self.recording else None

    @property
    def passes(self) -> int:
        """Return how often the ops before any optimizer run."""
        return self.training.micro_batches if self.training else 1

    @property
    def accumulate(self) -> str:
        return self.precision.accumulate if self.precision else FULL_SUMS

    @property
    def lacks_accumulation(self) -> bool:
        """Tell whether no GEMM is in a dtype that has the accumulation that was asked for."""
        asked = self.accumulate
        return asked != FULL_SUMS and not any(op.accumulation == asked for op in self.ops)

    @property
    def dtype_label(self) -> str:
        if self.precision:
            return self.precision.label
        if self.recording:
            return self.recording.dtype.name
        return self.dtypes[0].name if len(self.dtypes) == 1 else "mixed"

    @cached_property
    def sources(self) -> dict[str, Tensor]:
        """Return the inputs and weights, which no op computes."""
        computed = {tensor.name for op in self.ops for tensor in op.outputs}
        return {each.name: each.base for op in self.ops for each in op.inputs if each.name not in computed}

    def last_reads(self) -> dict[str, int]:
        """Return the index of the last op that reads each tensor. An output counts as read after every op."""
        reads = {tensor.name: index for index, op in enumerate(self.ops) for tensor in op.inputs}
        return reads | {tensor.name: len(self.ops) for tensor in self.outputs}

    @property
    def weight_bytes(self) -> int:
        """Return the size of all the weights, read by this pass or not. Tied ones of one format are held once."""
        deployment = self.deployment
        tensors = [*self.sources.values(), *(tensor for op in deployment.idle_ops for tensor in op.inputs)]
        if deployment.embedding:
            tensors.append(deployment.embedding)
        sizes = {(each.name, each.dtype.stored_as): each.nbytes for each in tensors if each.is_weight}
        return sum(sizes.values()) + deployment.idle_bytes

    @property
    def flops(self) -> int:
        return sum(op.flops * self.counts.get(op.layer, 1) for op in self.ops)

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        """Return the dtypes that the ops do arithmetic in."""
        dtypes = dict.fromkeys(op.dtype for op in self.ops if op.is_launched)
        return tuple(dtype for dtype in dtypes if dtype.name in GEMM_DTYPES)


OPTIMIZER_LAYER = "optimizer"
"""The optimizer's ops are in this layer. Those of the backward pass are in the layers whose gradients they compute."""
SYNC_LAYER = "gradients"
"""Collectives that run once a step, however many micro-batches it has, are in this layer."""


@dataclass(frozen=True)
class Training:
    batch: int | None
    """One micro-batch has this many examples, if that is known."""
    micro_batches: int
    model_flops: int
    """A step has these FLOPs in its matrix products, without those that are computed again."""
    trained_parameters: int
    gradients: Mapping[str, Tensor]
    """Each trained weight has its gradient here by name, as the optimizer gets it."""
    in_flight: int = 1
    """A pipeline's stage holds the saved activations of this many micro-batches at once."""


@dataclass(frozen=True)
class Split:
    ranks: Ranks
    all_stages: Graph
    stage: int = 0
    others: tuple[tuple[Graph, int], ...] = ()
    """Each kind of stage that is unlike this one has the graph of its first, and the number of such stages."""


class LiveBytes(NamedTuple):
    """A training step holds these bytes while one op or step runs, beside the weights and the optimizer's states."""

    gradients: int
    saved: int
    """These are the activations that the forward pass has left for the backward pass."""
    other: int
    """These are the remaining bytes that grow with the batch."""
    fixed: int
    """These are those that do not: libraries' workspaces, gathered weights, and terms of the weights' gradients."""

    @staticmethod
    def part_of(tensor: Tensor, saved: Container[str], terms: Container[str]) -> str:
        """Return the field that counts the tensor, given the names of the saved tensors and of the gradients' terms."""
        if tensor.role == "gradient":
            return "gradients"
        return "saved" if tensor.name in saved else "fixed" if tensor.is_weight or tensor.name in terms else "other"


@dataclass(frozen=True)
class Recording:
    """A recording is what a graph keeps of the PyTorch program that it came from."""

    dtype: DType
    peak_bytes: int
    """PyTorch's own pass holds at most this much beside the parameters, the buffers and an optimizer's states."""
    eager: Graph | None = None
    """This graph has every call as PyTorch makes it. It is None in that graph itself.

    A tensor that both graphs have under one name holds the same values in the same order, though its shape may differ.
    """
    covers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each op has the eager calls that it came from, which it shares with any other ops of the same pattern."""
    moved: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each eager tensor that now lies in another has a view of itself here, beside the view that is equal to it."""
    live: tuple[LiveBytes, ...] = ()
    """A training step has these for each eager call."""


@dataclass(frozen=True)
class Precision:
    """This says how a graph came from a `plain` one, by giving GEMMs dtypes of their own or another way to sum."""

    plain: Graph
    label: str
    """The label is the dtype that was asked for, or `mixed`."""
    accumulate: str
    refusals: Mapping[str, str]
    """Each GEMM that did not get that dtype has the reason here, by name."""
    multiplied: frozenset[str] = frozenset()
    """These GEMMs multiply in their `WeightFormat`. The others that have one expand their weights."""
