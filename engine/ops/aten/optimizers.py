"""PyTorch's kernels that update a whole list of tensors, as its fused optimizers do."""

from engine.graph.fusion_group import FusionGroup
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall

_CHUNK, _MOST_BLOCKS = 1 << 16, 320
_AT_ONCE = 4  # a tensor that is no multiple of this is updated an element at a time
_MOST_TENSORS = {1: 110, 2: 64, 3: 48, 4: 36}
"""A launch's arguments have room for so many tensors of each list, by the number of lists."""
_LISTS = {"_foreach_add": 1, "_foreach_copy": 2, "_fused_sgd": 2, "_fused_adamw": 4}


class MultiTensor(TorchCall):
    """Each block of the kernel takes one chunk of one tensor."""

    names = tuple(_LISTS)
    family = "pointwise"
    updates_several = True

    @property
    def label(self) -> str:
        return self.operator.lstrip("_").removeprefix("fused_")

    @property
    def chunks(self) -> list[int]:
        return [-(-each.size // _CHUNK) for each in self["self"]]

    @property
    def launches(self) -> int:
        launches = blocks = tensors = 0
        for chunks in self.chunks:
            full, blocks = divmod(blocks + chunks, _MOST_BLOCKS)
            launches, tensors = launches + full, int(blocks > 0) if full else tensors + 1
            if tensors == _MOST_TENSORS[_LISTS[self.operator]]:
                launches, blocks, tensors = launches + 1, 0, 0
        return launches + (blocks > 0)

    def elements_read(self) -> tuple[int, ...]:
        targets = len(self["self"]) if self.operator == "_foreach_copy" else 0
        return (0,) * targets + super().elements_read()[targets:]

    def work(self, group: FusionGroup) -> Work:
        """A row is one block's chunk, and the batch is the launches."""
        blocks, elements = sum(self.chunks), sum(each.size for each in self["self"])
        ragged = sum(each.size for each in self["self"] if each.size % _AT_ONCE)
        return self.described(
            group, "multi_tensor", blocks, elements // blocks, batch=self.launches, operands=_LISTS[self.operator],
            function="divide" if self.operator == "_fused_adamw" else "",
            align_x=self.dtype.itemsize if 2 * ragged > elements else 16,
        )  # fmt: skip
