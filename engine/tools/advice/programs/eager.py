"""These changes keep a program on PyTorch's own kernels: a CUDA graph, TF32, and bf16."""

from collections.abc import Iterator

from engine.base.dtypes import BF16, TF32
from engine.result.advice import Item
from engine.result.programs import limit
from engine.result.schema import Variant
from engine.result.training import whole_name
from engine.tools.advice.precision import TF32_CAUSE, try_errors
from engine.tools.advice.recorded import graph_item
from engine.tools.advice.trials import Trials
from engine.workload.schema import with_dtype

_HOST_NOISE = 0.1  # of the host's time, from run to run
_OTHER_HOSTS = 0.3  # of a predicted one, since the user's host is not the one that was calibrated
_NARROWER = (
    (TF32, ("fp32",), TF32_CAUSE, 'multiply in TF32, with torch.set_float32_matmul_precision("high")'),
    (BF16, ("fp32", "tf32"), "every tensor takes four bytes an element", "convert the module with .to(torch.bfloat16)"),
)


def launches(variant: Variant) -> Iterator[Item]:
    if limit(variant) == "host" and (host_us := variant.host_time_us) and variant.time_us:
        why = f"the host takes {host_us:,.0f} us to launch kernels that run for {variant.time_us:,.0f} us"
        change = f"replay the {whole_name(variant)} as a CUDA graph, with torch.cuda.graph or "
        change += 'torch.compile(mode="reduce-overhead")'
        noise = _OTHER_HOSTS if variant.source == "predicted" else _HOST_NOISE
        yield graph_item(variant, why, change, host_us, variant.time_us, noise * host_us)


def narrower(trials: Trials, has_error: bool) -> Iterator[Item]:
    backend, fusion = trials.strategy
    for dtype, wider, why, change in _NARROWER:
        if trials.before.dtype not in wider or trials.device.capability < dtype.min_capability:
            continue
        found = trials.differing(dtype.name, with_dtype(trials.workload, dtype.name), trials.strategy)
        options = ["--dtype", dtype.name, "--backend", backend, "--fusion", fusion]
        item = found and found.item(cause="precision", why=why, change=change, options=options, keeps_function=False)
        if item and trials.keeps(item):
            if has_error:
                try_errors(item, trials, trials.workload, dtype.name, trials.strategy)
            yield item
