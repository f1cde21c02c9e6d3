"""Some weights are whole on several ranks of one copy of the model, and each of those has a part of the gradient."""

from engine.base.training_fields import TrainableFields
from engine.ops.collective import Collective, Replicated
from engine.passes.lora import with_adapters
from engine.workload.models.transformer import transformer_graph
from engine.workload.transformer import LM_HEAD, TOKEN_TABLE, Transformer


def shared_by_tensor_ranks(model: TrainableFields) -> set[str]:
    """Return the whole weights that act on a rank's own part, such as a router or the norm of its heads."""
    if not isinstance(model, Transformer) or model.tensor_parallel == 1:
        return set()
    own, whole = (transformer_graph(each).ops for each in (model, model.model_copy(update={"tensor_parallel": 1})))
    if model.lora:
        own, whole = (tuple(with_adapters(ops, model.lora, model.name)[0]) for ops in (own, whole))
    shapes = {tensor.name: tensor.shape for op in whole for tensor in op.inputs}
    parts: set[str] = set()
    acting: dict[str, bool] = {}
    for op in own:
        if isinstance(op, Replicated) or (not isinstance(op, Collective) and any(t.name in parts for t in op.inputs)):
            parts.update(tensor.name for tensor in op.outputs)
            acting |= {each.name: each.shape == shapes.get(each.name) for each in op.inputs if each.is_weight}
    # The bias of a divided matrix is added by one rank, after which every rank has its whole gradient.
    return {name for name, is_whole in acting.items() if is_whole and acting[name.replace(".bias.weight", ".weight")]}


def shared_with_other_end(model: TrainableFields) -> set[str]:
    """A head that is tied to the embedding has a copy in the first stage and another in the last."""
    if not isinstance(model, Transformer) or not model.ties_head or model.pipeline_parallel == 1:
        return set()
    return {TOKEN_TABLE, f"{LM_HEAD}.weight"}
