"""Tiny modules with their arguments, and the means to compare a program with the real thing."""

import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from engine.base.arrays import NUMPY
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.workload.programs.graph import program_graph
from tests.workload.configs.tiny import TINY


@torch.library.custom_op("gemmscope_tests::double", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)


class Lines(nn.Module):
    """A module whose pass is a function of it and its arguments."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def language_model(name):
    """transformers' model of a tiny config, and its keywords."""
    config = transformers.AutoConfig.for_model(**TINY[name])
    torch.manual_seed(0)
    model = getattr(transformers, config.architectures[0])._from_config(config).eval()
    tokens = torch.randint(3, 37, (2, 9))
    more = {"decoder_input_ids": tokens[:, :5].clone()} if config.is_encoder_decoder else {}
    return model, {"input_ids": tokens, **more} | ({} if "bert" in name else {"use_cache": False})


def counted_flops(module, *args, **kwargs):
    """PyTorch's counter misses the CPU's fused attention, so that runs as its two products."""
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module.eval()(*args, **kwargs)
    return counter.get_total_flops()


def replayed(program, module, *args, **kwargs):
    """The graph's outputs in float64, from the module's own tensors."""
    graph = program_graph(program)
    named = dict([*module.named_parameters(), *module.named_buffers()])
    named |= {f"input.{key}": value for key, value in (*enumerate(args), *kwargs.items())}
    values = {}
    for name, source in graph.sources.items():
        if name not in named:  # fresh memory, or a constant that the pass makes on the host
            values[name] = draw(source, graph.seed)
            continue
        flat = named[name].detach().as_strided(source.shape, (1,), 0)
        values[name] = (flat.double() if flat.is_floating_point() else flat).numpy()
    evaluate(NUMPY, graph.ops, values)
    return [
        torch.from_numpy(values[each.name].ravel()).as_strided(each.shape, each.strides, each.offset)
        for each in graph.outputs
    ]


def ops_of(program):
    return [call.op.partition(".")[0] for call in program.calls]
