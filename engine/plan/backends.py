"""What each backend can run and fuse, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.graph.graph import Graph


@dataclass(frozen=True)
class Backend:
    name: str
    title: str
    dtypes: tuple[str, ...]
    min_capability: int
    default_fusion: str
    epilogue_orders: tuple[tuple[str, ...], ...] = ()
    """The orders in which its GEMM can apply pointwise rules. Any may be left out."""
    activations: Mapping[str, str] = field(default_factory=dict)
    """For each activation that it fuses, the function that it really computes."""

    def cannot_run(self, graph: Graph, capability: int) -> str | None:
        """Why it cannot run the graph on a GPU of this compute capability, if it cannot."""
        if capability < self.min_capability:
            return f"{self.name} needs sm_{self.min_capability} or later, and this GPU is sm_{capability}"
        for dtype in graph.dtypes:
            if dtype.name not in self.dtypes:
                return f"{self.name} runs {' and '.join(self.dtypes)}, not {dtype.name}"
            if capability < dtype.min_capability:
                return f"{dtype.name} needs sm_{dtype.min_capability} or later, and this GPU is sm_{capability}"
        return None


_ALL_DTYPES = ("fp32", "tf32", "fp16", "bf16")

BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("cublas", "cuBLAS", _ALL_DTYPES, min_capability=75, default_fusion="none"),
        Backend(
            "cublaslt",
            "cuBLASLt",
            _ALL_DTYPES,
            min_capability=75,
            default_fusion="epilogues",
            epilogue_orders=(("bias", "residual", "activation"),),
            activations={"relu": "relu", "gelu": "gelu_tanh", "gelu_tanh": "gelu_tanh"},
        ),
        Backend(
            "hgemm",
            "hgemm",
            ("fp16", "bf16"),
            min_capability=80,
            default_fusion="epilogues",
            epilogue_orders=(("bias", "residual", "activation"), ("bias", "activation", "residual")),
            activations={function: function for function in ("relu", "gelu", "gelu_tanh", "silu", "swiglu")},
        ),
    )
}
