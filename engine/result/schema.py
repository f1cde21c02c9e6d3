"""The result format."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from engine.base.arguments import path_text
from engine.base.display import Summarised, Summary
from engine.base.error_limit import ErrorLimit, Measure
from engine.base.files import write_atomically
from engine.base.units import size_text
from engine.base.values import shown
from engine.result.gemm_shape import GemmShape
from engine.result.least_format import least_format
from engine.result.record import Amount, Count, Rate, Record, Size
from engine.result.stored import read_stored
from engine.result.traced_records import Copies, Gaps, Recoverable, Timeline, Unfused

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 2
"""A result says format 2 only if the first release would misread it: see `least_format`."""
EAGER = "eager"
WRONG_FUNCTION = "the function is wrong: "


Source = Literal["measured", "predicted", "traced"]
Status = Literal["ok", "overflow", "wrong"]
Outcome = Literal["faster", "slower", "same", "not_fused", "unknown"]


def _checked_workload(workload: dict[str, Any]) -> dict[str, Any]:
    for field in ("kind", "name"):
        if not isinstance(workload.get(field, ""), str):
            raise ValueError(f"its {field} must be text")
    return workload


StoredWorkload = Annotated[dict[str, Any], AfterValidator(_checked_workload)]
"""A workload's fields. Most are checked only when it is run again, so that a file opens whatever becomes of them."""


class Clocks(Record):
    """The GPU's clocks, as NVML gave them during a timing."""

    sm_mhz: Count
    """The clock of the SMs."""
    memory_mhz: Count
    """The clock of the memory."""


class Candidate(Record):
    """One of the kernels that were raced for a step."""

    name: str
    """The kernel's name."""
    time_us: Amount | None
    """Its time in the race."""
    failure: str | None = None
    """The reason why it was passed over."""


class Tuning(Record):
    """The race by which `cublaslt` or `hgemm` chose a step's kernel."""

    candidates: list[Candidate]
    """The candidates, in the heuristic's order. Where an earlier run left a winner in the cache, `hgemm` lists only
    that one."""
    chosen: Count
    """The index of the winner among the candidates."""
    first_time_us: Amount | None
    """The time that the first candidate would have cost."""

    @model_validator(mode="after")
    def _chosen_is_listed(self) -> Self:
        if self.chosen >= len(self.candidates):
            raise ValueError(f"chosen ({self.chosen}) must be the index of one of its candidates")
        return self


class Roofline(Record):
    """The ceilings of a roofline. They are rates that kernels reach, and not the datasheet's."""

    peak_tflops: dict[str, Rate]
    """The ceiling on arithmetic, for each dtype."""
    bandwidth_gbs: Rate
    """The ceiling on traffic with the GPU's memory."""
    source: Source
    """How the ceilings were found."""
    l2_bandwidth_gbs: Rate | None = None
    """The ceiling on traffic through the L2 cache."""
    l2_bytes: Count | None = None
    """The size of the L2 cache."""


class Prediction(Record):
    """The simulator's prediction for one call of a step."""

    time_us: Amount
    """The predicted time."""
    low_us: Amount
    """The lower end of the 90% interval."""
    high_us: Amount
    """The upper end of the 90% interval."""
    kernels: Count
    """The predicted number of kernels."""
    bound: str
    """What most of the time goes to, as listed below.

    - `launch` is the launch, the first loads, and any second kernel that sums a split k.
    - `compute` is the SMs' work, or the power that it draws.
    - `wave tail` is the same, with over a fifth of the waves idle or spent on padding. That includes waves left idle
      because the library is predicted to pick a poor tile.
    - `memory` is traffic from memory or L2.
    - `L2 capacity` is traffic whose matrices only just fit the L2 cache, or only just miss it, so that a slightly
      larger size can be much slower. Only a list of GEMMs on a profile from a table gets it.
    - `alignment` means that rows which are not multiples of 16 bytes take over 1.25 times as long as aligned ones
      would.
    """
    outside: str | None = None
    """The way in which the step is beyond what the profile was calibrated on, or null if it is within that."""


class PassPrediction(Record):
    """The simulator's prediction for a whole variant."""

    profile: str
    """The name of the profile that made the prediction."""
    profile_source: str
    """That profile's `source`."""
    time_us: Amount
    """The predicted time."""
    low_us: Amount
    """The lower end of the 90% interval."""
    high_us: Amount
    """The upper end of the 90% interval."""
    kernels: Count
    """The predicted number of kernels."""
    outside_share: Amount
    """The share of the time that is in steps outside the calibration."""
    second_stream_us: Amount | None = None
    """The cost of a second stream, which is part of the time of each kernel without programmatic dependent launch."""


class ErrorCoverage(Record):
    """The part of the workload that the error pass covered."""

    source: Source | None = None
    """Whether the errors were measured on a GPU, or predicted by emulating its arithmetic."""
    sampled: bool | None = None
    """Whether the pass took a smaller input than the workload's."""
    sample: dict[str, Count] = Field(default_factory=dict)
    """The sizes that the sample changed, by field."""
    layers_covered: Count | None = None
    """The number of layers that the pass reached."""
    layers_total: Count | None = None
    """The number of layers that there are."""
    description: str | None = None
    """The coverage in words, with the reason why the pass ended early if it did."""


class HeadAgreement(Record):
    """The agreement of a head's logits with the float64 reference's."""

    predictions: Count
    """The number of predictions that were compared."""
    classes: Count
    """The number of classes that each prediction chooses among."""
    top1_agreement: Amount
    """The share of the predictions whose best class is the reference's."""
    kl_divergence: float | None
    """The mean KL divergence from the reference, in nats."""


class Figures(Record):
    """Variants, layers and steps all have these figures. A step's are for one call. A layer's are the sums of its
    steps', weighted by their counts, and so are those of a list of GEMMs."""

    time_us: Amount | None = None
    """The median time in a burst. A model's is that of its whole pass, a step's is timed alone, and a layer's is the
    sum of its steps'. In a trace, a step's is the mean over its calls of its kernels' summed time, and a variant's is
    the sum over all its kernels."""
    in_pass_us: Amount | None = None
    """The time within the real pass, which for a layer or a variant is the sum of its steps'. It is null unless a model
    was measured with CUPTI."""
    spread_us: Amount | None = None
    """The interquartile range of the timing's samples."""
    clocks: Clocks | None = None
    """The clocks during the timing. Of several steps, they are the lowest."""
    kernels: Count | None = None
    """The number of kernels. A measurement counts the kernel nodes of the captured graph."""
    flops: Count | None = None
    """The matrix work alone, which is 2 m n k batch for a GEMM. Attention counts its full square. It is null where a
    trace has no shape, and then in every sum over that step."""
    useful_flops: Count | None = None
    """The FLOPs without the masked work that a kernel skips. Fused attention skips it, and batched GEMMs do not."""
    bytes: Count | None = None
    """The least traffic, computed with each operand read once and each output written once. It is null where a trace
    has no shape."""
    tflops: Amount | None = None
    """The useful FLOPs over `time_us`, in TFLOP/s."""
    intensity: Amount | None = None
    """The useful FLOPs over `bytes`."""
    roofline_share: Amount | None = None
    """The least time that the roofline's ceilings allow, over `time_us`. It is at most 1, unless the roofline has no L2
    ceiling."""
    error: float | None = None
    """The relative L2 distance from float64. A step has its own, a layer or a list has its worst step's, and a model
    has its output's. It is null past what the error pass covered."""
    nan_count: Count | None = None
    """The NaNs in the output. A layer or a list has the sum over its steps, and a model has the count of its last
    output."""
    inf_count: Count | None = None
    """The infinities in the output, counted as the NaNs are."""
    status: Status = "ok"
    """It is `overflow` if the output has a NaN or an infinity, and `wrong` if a kernel failed its check. What is
    `wrong` has no time."""


class _Named(Record):
    name: str
    """The name, which is unique within the variant and the same from run to run."""


class Exchange(Record):
    """What a collective passes between ranks."""

    among: str
    """The ranks that take part: `tensor`, `expert`, `pipeline` or `data`."""
    ranks: Size
    """The number of those ranks."""
    bytes: Count
    """The size of the collective."""


class StepResult(Figures, _Named):
    """A step is one launch, or the few kernels of one library call. It is named after its first op, or in a program
    after its module.

    In a trace, the name has the layer, and then the op and its shape or else the kernel. It ends in `~2`, `~3` and so
    on to stay unique. The steps of gemmscope's own captures keep their names.
    """

    layer: str
    """The layer that the step belongs to. In a trace it is the innermost named range, or else the phase, or else
    `unattributed`."""
    kind: str
    """The kind of work, as listed below.

    - A described model has `gemm`, `attention` (fused), `pointwise`, `softmax`, `norm` (with any residual that is fused
      into it), `heads` (rotary embedding and cache writes), `copy` (a change of layout), `routing` (to and from
      experts), `quantise`, `dequantise`, `im2col` and `pool`. Training adds `embedding`, `loss`, `reduction` and
      `optimizer`.
    - A split model also has `communication` for a collective, and `bubble` for a pipeline's idle time. These two are
      `predicted` even in a measured variant.
    - A program also has `convolution`, `embedding`, `reduction` and `recurrent`. Its `other` is an op that gemmscope
      does not know, which a prediction prices by its bytes.
    - A trace's kernels are `gemm`, `attention`, `convolution`, `norm` (softmax too), `pointwise`, `copy`,
      `communication` or `other`, as their names or ops suggest.
    """
    phase: str | None = "forward"
    """The phase is `forward`, `backward` or `optimizer`. In a trace it is null outside PyTorch's ops."""
    dtype: str | None = None
    """The dtype that the step computes in, which for a GEMM is that of its operands."""
    weight_format: str | None = None
    """The format of the weights that it expands, alone or inside a GEMM."""
    ops: list[str] = Field(default_factory=list)
    """What the kernel computes, such as `["gemm", "bias", "gelu_tanh"]`."""
    covers: list[str] = Field(default_factory=list)
    """The graph's ops in the step, which have the same names under every fusion set. In a program they are the calls of
    `torch/eager` whose work it does."""
    backend: str | None = None
    """The backend that ran a GEMM or fused attention, such as `cublaslt` or `cudnn`. It is `torch` for any call that
    PyTorch runs, and null for other kinds."""
    gemm: GemmShape | None = None
    """The shape, if the step is a GEMM."""
    groups: Size | None = None
    """The number of GEMMs in a grouped one of a trace. Its `gemm` has the sizes of them all together."""
    collective: Exchange | None = None
    """What is exchanged, if the step is a collective."""
    count: Size = 1
    """The number of its calls. In a model that is 1, or the number of micro-batches."""
    source: Source
    """How its time and its number of kernels were found."""
    kernel_names: list[str] | None = None
    """The names of its kernels."""
    other_nodes: Count | None = None
    """The number of its graph's other nodes, such as memsets."""
    launched_by: str | None = None
    """The op or range that launched it in a trace, or null if it is unattributed."""
    overlap_us: Amount | None = None
    """The part of a collective's `time_us` that is hidden behind the rank's kernels; layers and totals count only the
    rest. In a trace it is the part of the time before the previous kernel on the stream had ended."""
    bound: str | None = None
    """The roofline's ceiling over a measured step, which is `compute`, or `memory` with L2 included. A predicted step
    has its prediction's `bound`."""
    dram_bytes: Count | None = None
    """The least number of its `bytes` that come from or go to the GPU's memory, because L2 cannot hold them. It is
    computed."""
    buffer_bytes: Count | None = None
    """The size of an im2col's buffer."""
    accumulated_error: float | None = None
    """The error at this point of the real pass, with that of all earlier steps."""
    max_error: float | None = None
    """The largest absolute error of one element, given the reference's input."""
    expected_error: float | None = None
    """The `error` that normally distributed data give in its dtype."""
    max_magnitude: float | None = None
    """The largest magnitude among the reference's values of its outputs, and of the model's input if it reads that."""
    format_max: float | None = None
    """The largest finite value of its results' dtype, before any quantising."""
    first_non_finite: list[Count] | None = None
    """The index of its output's first NaN or infinity, in the error pass's sample if there is one."""
    tuning: Tuning | None = None
    """The race that chose its kernel."""
    prediction: Prediction | None = None
    """The simulator's prediction, which a measured step has too."""
    notes: list[str] = Field(default_factory=list)
    """Sentences on substitutions, on candidates that were passed over, and on why it is wrong or is not in FP8."""


class LayerResult(Figures, _Named):
    """A layer is a run of steps. A step that spans two layers belongs to the first, so a variant can lack a layer such
    as `final`: match layers by name.

    A program's layers are its numbered blocks, such as `model.layers.3`, and the modules outside them. The file lists
    every one. The terminal and the dashboard fold those that do the same work, with a star for each number in which
    they differ.
    """

    source: Source
    """How its time and its number of kernels were found."""
    accumulated_error: float | None = None
    """That of its last step."""
    gradient_error: float | None = None
    """In training, the relative L2 distance of its weights' gradients from float64's, on the error pass's sample. A
    tied head's gradient is the embedding's."""
    underflow_share: Amount | None = None
    """In training, the share of the gradients of its linear layers' outputs that fp16 would round to zero without loss
    scaling."""


class SiteCost(Record):
    """The cost of one call of a whole partition, before or after a fusion rule."""

    steps: list[list[str]] = Field(default_factory=list)
    """The partition's steps, each as a list of its ops."""
    time_us: Amount | None = None
    """The sum of the steps' times alone."""
    spread_us: Amount | None = None
    """The spread of that time."""
    kernels: Count | None = None
    """The number of kernels."""
    bytes: Count | None = None
    """The least traffic."""
    error: float | None = None
    """The error of the partition's output, given the reference's input, on the error pass's sample. Of a model's equal
    partitions only the first has it. Its source is the variant's `error_coverage.source`."""
    status: Status = "ok"
    """It is `wrong` if one of the steps' kernels failed its check."""


class Saving(Record):
    """There is one saving for each rule that was tried in each partition against each baseline, in the order in which
    the rules apply. A rule's `before` is the previous rule's `after`, so the entries of one baseline add up to the
    saving against that fusion set on the same backend. Filter by `baseline` before you sum, because most rules appear
    under two."""

    rule: str
    """The name of the fusion rule. Against `eager` it is one of those below.

    - `packing` joins sibling projections, and `epilogue` is for ops that joined a GEMM.
    - `attention`, `rotary`, or else the kind of the fused step, such as `norm`, is for any other fusion.
    - `other kernel` means that nothing was fused.
    - `removed` is for a call that is not needed, and `added` for a step that PyTorch does without.
    - `unchanged` is the one entry with all the calls that stay PyTorch's. Their time differs because they run among
      other kernels, or read their operands with other strides.
    """
    site: str
    """The partition, named by its first op."""
    layer: str | None = None
    """The layer that the partition is in."""
    baseline: str = "none"
    """The fusion set that the saving is against, as listed below.

    - Against `none`, every rule of the variant's fusion set has an entry.
    - Against `framework`, the rules that PyTorch does not apply have one, so a `framework` variant has none. The set
      `epilogues` also has `attention` as a loss, since it goes without fused attention.
    - `eager` takes the place of `framework` in a program's result, if `torch/eager` ran in the same dtype. Each entry
      sets some of PyTorch's calls beside the steps that they became, so it includes any gain from another backend. The
      entries add up to the difference of the two `steps_time_us`, and have no `error`.
    """
    count: Size = 1
    """The number of the partition's calls."""
    source: Source | None = None
    """How the times were found."""
    outcome: Outcome = "unknown"
    """The effect on the time. It is `same` within the spread or 1%, and `unknown` if a side has no time."""
    reason: str | None = None
    """The reason for `not_fused`."""
    before: SiteCost
    """The partition without the rule."""
    after: SiteCost
    """The partition with the rule."""


class MemoryTimeline(Record):
    """Each list has the bytes that a training step holds during each of the variant's steps."""

    gradients: list[Count]
    """The gradients."""
    saved: list[Count]
    """The activations that are saved for the backward pass."""
    other: list[Count]
    """All other tensors, apart from the weights and the optimizer's states."""


class Memory(Record):
    """The computed memory of a model, or of a list's largest GEMM. In a split model every figure is one rank's. In
    training each part's figure is its own largest. Neither a framework's fragmentation nor a desktop's share is
    counted."""

    weights_bytes: Count
    """All of the model's weights, whatever the batch: the token embedding too, the experts that no token reaches, and
    in decoding the encoder. Each is in its GEMM's dtype, so latent attention's expansion is in 16 bits in decoding. A
    tied head shares the embedding, unless it is quantised."""
    cache_bytes: Count
    """The cache of keys and values."""
    activations_bytes: Count
    """The activations, whose buffers are reused after their last reader."""
    reserved_bytes: Count | None = None
    """What a process holds beside its tensors: the CUDA context, workspaces and communication buffers. It is null in
    older results, whose `fits` did not count it.

    It is 640 MiB on every GPU. On an H100 with driver 580, `cudaMemGetInfo` showed 527 MiB for the context, and 636 MiB
    once PyTorch had run cuBLAS, cuBLASLt and cuDNN. In a split model it is 2 GiB, for NCCL too, which is the upper end
    of what vLLM's processes are reported to hold.
    """
    device_bytes: Count
    """The total that CUDA reports, which is less than the datasheet's: 79.2 GiB on an 80 GB H100."""
    fits: bool
    """Whether the tensors' peak and `reserved_bytes` together fit in `device_bytes`."""
    gradients_bytes: Count | None = None
    """The gradients of a training step."""
    optimizer_bytes: Count | None = None
    """The optimizer's states, with any master weights."""
    peak_bytes: Count | None = None
    """The peak of a training step's tensors. It is below the sum of its parts, since the activations shrink while the
    gradients grow."""
    peak_step: str | None = None
    """The name of the step at which that peak falls."""
    largest_batch: Count | None = None
    """The largest batch that a training step fits with, worked out by scaling the activations. It is 0 if none fits."""
    timeline: MemoryTimeline | None = None
    """The memory during each step of a training step."""
    stage: Size | None = None
    """The stage of a pipeline, from 1, that needs the most and that these figures are of. If it is not
    `parallel.stage`, then `peak_step` and `timeline` refer to steps that are not listed."""

    @property
    def total_bytes(self) -> int:
        return self.peak_bytes or self.weights_bytes + self.cache_bytes + self.activations_bytes

    def shortfall(self, device: str | None) -> str:
        """Return why the variant does not fit, as part of a sentence."""
        tensors, reserved, available = map(size_text, (self.total_bytes, self.reserved_bytes or 0, self.device_bytes))
        return f"it needs {tensors} for tensors and {reserved} for CUDA and its libraries, and {device} has {available}"


class AllReduce(Record):
    """The all-reduces between tensor-parallel ranks in one pass."""

    count: Count
    """The number of all-reduces."""
    bytes: Count
    """Their size in all."""
    timed: bool = False
    """Whether the variant's time includes them. It is false only in older results."""


class Parallel(Record):
    """The way in which a model is split over GPUs, and the parts of the busiest rank's time. The variant's `time_us` is
    the sum of `compute_us`, `exposed_us` and `bubble_us`, of which only the first is ever measured."""

    gpus: Size
    """The number of GPUs in all."""
    tensor_parallel: Size
    """The number of tensor-parallel ranks."""
    expert_parallel: Size
    """The number of expert-parallel ranks."""
    pipeline_parallel: Size
    """The number of the pipeline's stages."""
    data_parallel: Size
    """The number of data-parallel copies."""
    stage: Size
    """The busiest stage, from 1, whose steps are listed."""
    compute_us: Amount | None
    """The time of the rank's own work."""
    communication_us: Amount
    """The whole duration of its collectives."""
    exposed_us: Amount
    """The part of `communication_us` that the rank waits for."""
    bubble_us: Amount
    """The time for which the pipeline leaves the rank idle."""


class ConvolutionResult(Record):
    """This sets im2col and a GEMM beside cuDNN's implicit GEMM. Both sides are the bare convolution, without a bias or
    an activation. The variant's own time always uses im2col."""

    site: str
    """The name of the convolution's GEMM."""
    layer: str
    """The layer that the convolution is in."""
    kernel: list[Count]
    """The height and width of its window."""
    gemm: GemmShape | None = None
    """The shape of its GEMM."""
    source: Source
    """How the times were found."""
    im2col_us: Amount | None = None
    """The time of im2col. It is 0 where the input is already the GEMM's operand, as for a 1x1 kernel with stride 1."""
    gemm_us: Amount | None = None
    """The time of the GEMM on the variant's backend."""
    cudnn_us: Amount | None = None
    """The time of cuDNN's convolution."""
    cudnn_kernels: list[str] | None = None
    """The names of cuDNN's kernels."""
    reason: str | None = None
    """The reason why `cudnn_us` is null."""


class _Identity(Record):
    id: str
    """The id is `BACKEND/FUSION/DTYPE`, and then any other accumulation, as in `/fast_sums`. It is unique in the file.
    Another program's trace has `gpu0`, `gpu1` and so on, or `host` if it has no kernels."""
    backend: str | None = None
    """The backend, or null in another program's trace."""
    fusion: str | None = None
    """The fusion set, or null in another program's trace."""
    dtype: str | None = None
    """The dtype, which in a trace is that of the GEMMs. It is `mixed` if a list's rows differ, or if a model's
    `step_dtypes` has another dtype."""


class Skipped(_Identity):
    """A variant that could not run."""

    reason: str
    """The reason why it could not."""

    @property
    def has_wrong_function(self) -> bool:
        """Tell whether the backend is a user's function that failed its checks."""
        return self.reason.startswith(WRONG_FUNCTION)


class Variant(Figures, _Identity):
    """A variant is the workload under one backend, fusion set, dtype and accumulation, or one GPU of a trace."""

    device: str | None = None
    """The GPU's short name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """This has `accumulate`, unless that is fp32. A trace has the `profile` that ranked its GEMMs, and with a backward
    pass the number of its `training_steps`."""
    source: Source
    """How the times and the numbers of kernels were found."""
    notes: list[str] = Field(default_factory=list)
    """Sentences on what a reader should know about the figures."""
    steps_time_us: Amount | None = None
    """The sum of the steps' times, each timed alone."""
    span_us: Amount | None = None
    """In a trace, the time from the first kernel's start to the last one's end."""
    idle_us: Amount | None = None
    """The part of `span_us` with no kernel, copy or memset. It is null unless `gaps.is_reliable`."""
    passes: Size | None = None
    """The number of passes in gemmscope's own capture. Its time and its kernels are sums over all of them."""
    sustained_time_us: Amount | None = None
    """The time of a model or a list under continuous load."""
    sustained_clocks: Clocks | None = None
    """The clocks under that load."""
    energy_j: Amount | None = None
    """The energy of one pass or training step under that load. Only each dtype's fastest measured variant has it.
    In a split model it is one GPU's, without its waits for the others."""
    summed_blocks: Count | None = None
    """The number of distinct blocks that were measured one at a time, if the GPU had no room for the whole model.
    `time_us` is then their sum over the model, and there is no sustained time."""
    host_time_us: Amount | None = None
    """The host's time to launch the pass under `torch/eager`, from the same `source`; `time_us` stays the GPU's. If one
    of the two is over 1.1 times the other, the summary says that it limits the pass."""
    tokens_per_s: Amount | None = None
    """The tokens that one pass or training step takes in, over `time_us`, with those of all data-parallel copies.
    Decoding takes one for each sequence. It is null for a model that takes no tokens, such as ViT."""
    mfu: Amount | None = None
    """The model's matrix FLOPs, with masked ones and without recomputed ones, over `time_us` and the datasheet's peak
    for the dtype. An H100's peak is 989 TFLOP/s in 16 bits. It is null for a list or a mix of dtypes."""
    parameters: Count | None = None
    """The whole model's parameters, with tied ones counted once. It is null for a list, and for a config whose count
    gemmscope cannot be sure of."""
    trained_parameters: Count | None = None
    """The parameters that a training step has gradients of."""
    memory_bytes: Count | None = None
    """The tensors' peak, without `memory.reserved_bytes`. Outside training it is the sum of the weights, the cache and
    the activations."""
    memory: Memory | None = None
    """The parts of the memory, and whether they fit."""
    all_reduce: AllReduce | None = None
    """The all-reduces under tensor parallelism."""
    parallel: Parallel | None = None
    """The split of a model over several GPUs."""
    roofline: Roofline | None = None
    """The ceilings that `roofline_share` rests on."""
    prediction: PassPrediction | None = None
    """The simulator's prediction, which a measured variant has too."""
    error_coverage: ErrorCoverage = Field(default_factory=ErrorCoverage)
    """What the errors cover, and how they were found."""
    head: HeadAgreement | None = None
    """The agreement of the logits, in a model with a head."""
    first_overflow: str | None = None
    """The name of the first step whose output has a NaN or an infinity."""
    savings: list[Saving] = Field(default_factory=list)
    """What each fusion rule saves."""
    convolutions: list[ConvolutionResult] = Field(default_factory=list)
    """Each convolution beside cuDNN's, in a measured variant. One with FP8, `step_dtypes` or another accumulation has
    none."""
    gaps: Gaps | None = None
    """A trace's idle time, by cause."""
    copies: list[Copies] = Field(default_factory=list)
    """A trace's copies, by route."""
    recoverable: list[Recoverable] = Field(default_factory=list)
    """A trace's GEMMs that have a shape, ranked by the time that they waste."""
    unfused: list[Unfused] = Field(default_factory=list)
    """A trace's steps that could be a GEMM's epilogue."""
    layers: list[LayerResult] = Field(default_factory=list)
    """The layers, in order."""
    steps: list[StepResult] = Field(default_factory=list)
    """The steps, in order."""
    timeline: Timeline | None = None
    """The start and the length of a trace's first kernels."""

    @model_validator(mode="after")
    def _refers_to_own_steps(self) -> Self:
        named = {name for entry in self.unfused for name in (entry.after, entry.step)}
        if named and (lacked := named - {step.name for step in self.steps}):
            raise ValueError(f"unfused names {min(lacked)!r}, which is not among its steps")
        live = self.memory.timeline if self.memory and self.has_own_memory else None
        if live and {len(live.gradients), len(live.saved), len(live.other)} != {len(self.steps)}:
            raise ValueError("memory.timeline must have a figure for each of its steps")
        if self.timeline:
            if len({len(getattr(self.timeline, column)) for column in Timeline.model_fields}) > 1:
                raise ValueError("timeline has lists of different lengths")
            for step, kernel in zip(self.timeline.step, self.timeline.kernel, strict=True):
                if step >= len(self.steps) or kernel >= len(self.steps[step].kernel_names or ()):
                    raise ValueError(f"timeline has kernel {kernel} of step {step}, which is not among its steps")
        return self

    @property
    def has_own_memory(self) -> bool:
        """Tell whether the memory is that of the rank whose steps these are, and not of a fuller stage."""
        return not (self.memory and self.parallel) or self.memory.stage in (None, self.parallel.stage)

    def __repr__(self) -> str:
        from engine.result.summaries import variant_line

        return f"<Variant {shown(self.id, 80)}: {shown(variant_line(self), 160)}>"


class Sensitivity(Record):
    """This is what one GEMM, or one layer, does when it alone has a narrower dtype."""

    name: str
    """The name of the GEMM or the layer."""
    layer: str
    """The layer that it is in."""
    dtype: str
    """The narrower dtype."""
    share: Amount
    """Its share of what all of them add to the output's squared error, or else to the KL divergence."""
    saved_us: float
    """The time that the narrower dtype saves."""


class ErrorBudget(Record):
    """The outcome of a search for the fastest precision within an error."""

    limit: float
    """The most error or KL divergence that is allowed, or the least top-1 agreement."""
    chosen: str | None
    """The id of the chosen variant, or null if none keeps to the limit."""
    best_single: str | None
    """The id of the fastest variant in a single dtype that keeps to the limit, or null if none does."""
    workload: dict[str, Any] | None
    """The workload that runs as the chosen variant did."""
    measure: Measure = "error"
    """The figure that the limit is on."""
    sensitivities: list[Sensitivity] = Field(default_factory=list)
    """The GEMMs, with the most sensitive first. There are none for a list, if no unquantised dtype keeps to the limit,
    or if no narrower dtype is allowed."""

    @property
    def error_limit(self) -> ErrorLimit:
        return ErrorLimit(self.measure, self.limit)


class Result(Summarised, Record):
    """A result has the findings of a run or of an imported trace, for each variant. A trace's has no errors, savings or
    roofline."""

    model_config = ConfigDict(validate_assignment=True)  # so that the format follows what is added later

    type: Literal["result"] = "result"
    """The type of the file."""
    format: int = 1
    """The number of the file's format. It is 2 for a training step, a recorded program, quantised weights, several
    GPUs, a budget on the logits, or a workload with a field that version 0.1 lacks. Otherwise it is 1, so that an older
    gemmscope opens what it understands."""
    workload: StoredWorkload = Field(default_factory=dict)
    """The workload with its overrides and defaults. Saved alone, it is a workload file. A trace's is only
    `{"kind": "trace"}` and a `name`."""
    environment: dict[str, Any] = Field(default_factory=dict)
    """When the result was made, and with what: `created`, `gemmscope`, `python` and `numpy`, and the keys below.

    - A measured run adds `gpu`, `capability`, `sms`, `memory_bytes`, `l2_bytes`, `power_limit_w`, `driver`, `cuda` (the
      driver's), `cublas`, `cudnn`, `nvrtc`, `cupy` and `nvmath`.
    - A predicted run adds `profile`, with that profile's `name`, `gpu`, `source`, `credit`, `specs` and `environment`.
    - A trace adds the `profiler`, the file's name as `trace` and, if its GPUs are alike, what it says of them.
    """
    warnings: list[str] = Field(default_factory=list)
    """Sentences on what makes the figures doubtful: a disturbed GPU, a trace's lost kernels or impossible times, or a
    run that did not finish."""
    skipped: list[Skipped] = Field(default_factory=list)
    """The variants that could not run."""
    variants: list[Variant] = Field(default_factory=list)
    """The variants that ran."""
    error_budget: ErrorBudget | None = None
    """The outcome of `--error-budget`."""

    @model_validator(mode="after")
    def _unique_ids(self) -> Self:
        if len({variant.id for variant in self.variants}) < len(self.variants):
            raise ValueError("two variants have the same id")
        return self

    @model_validator(mode="after")
    def _with_least_format(self) -> Self:
        if self.format < (least := least_format(self)):
            self.format = least
        return self

    def to_frame(self) -> "pd.DataFrame":
        """Return a table with one row for each step of each variant, as `--format csv` prints it.

        The columns `variant`, `backend`, `fusion` and `device` are the variant's. The others are the step's fields and
        its GEMM's, with lists joined by `; `. The step's own backend is `step_backend`, and its prediction is in
        `predicted_us`, `predicted_low_us`, `predicted_high_us` and `outside`.

        A training step adds the variant's `tokens_per_s`, `mfu` and `largest_batch`, and `layer_gradient_error` and
        `layer_underflow_share` of the step's layer. The memory that is held during the step is in `held_weights_bytes`,
        `held_optimizer_bytes`, `held_gradients_bytes`, `held_saved_bytes` and `held_other_bytes`.
        """
        from engine.result.frame import step_table

        return step_table(self.variants)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON atomically: an interrupted save leaves any earlier file as it was."""
        write_atomically(Path(path_text("path", path)), self.__pydantic_serializer__.to_json(self) + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a saved result. Raises `InputError` if the file is not one."""
        return read_stored(Path(path_text("path", path)), cls, "result", FORMAT)

    def _summary(self) -> Summary:
        from engine.result.summaries import result_summary

        return result_summary(self)
