"""PyTorch's LSTMs, GRUs and plain RNNs. cuDNN runs all of a module's layers and time steps in one call."""

from engine.base.dtypes import FP32, TF32
from engine.graph.fusion_group import FusionGroup
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall


class Recurrent(TorchCall):
    names = ("gru", "lstm", "rnn_relu", "rnn_tanh")
    family = "recurrent"

    @property
    def flops(self) -> int:
        """Every token is multiplied once by each of the weight matrices."""
        x, weights = self["input"], sum(each.size for each in self["params"] if len(each.shape) == 2)
        return int(2 * x.size // x.shape[2] * weights)

    @property
    def depth(self) -> int:
        return max(int(each.shape[-1]) for each in self["params"] if len(each.shape) == 2)

    def work(self, group: FusionGroup) -> Work:
        """Describe the GEMM of one time step of one layer in one direction, with all of those as its batch."""
        steps, sequences = self["input"].shape[:2][:: -1 if self["batch_first"] else 1]
        cells, gates = steps * self["num_layers"] * (1 + bool(self["bidirectional"])), self["params"][0].shape[0]
        k = max(1, self.flops // (2 * sequences * gates * cells))
        work = self.described(group, "recurrent", sequences, gates, k=k, batch=cells)
        return work._replace(dtype=TF32.name) if self.dtype == FP32 else work  # as cuDNN is allowed by default
