"""An allocator hands out the places of an arena, as a pass asks for buffers and frees them."""

from collections import defaultdict


class SameSizes:
    """This reuses the most recently freed buffer of the same size, which is the likeliest to be in L2."""

    def __init__(self) -> None:
        self.end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def fresh(self, size: int) -> int:
        self.end += size
        return self.end - size

    def take(self, size: int) -> int:
        return self._free[size].pop() if self._free[size] else self.fresh(size)

    def free(self, offset: int, size: int) -> None:
        self._free[size].append(offset)


class BestFit(SameSizes):
    """This splits and joins free buffers. A recorded module can have a new size in every layer, as a DenseNet does."""

    def __init__(self) -> None:
        super().__init__()
        self._gaps: dict[int, int] = {}
        """Each free run of the arena has its size here, by its offset."""

    def take(self, size: int) -> int:
        fitting = [offset for offset in reversed(self._gaps) if self._gaps[offset] >= size]
        if fitting:
            offset = min(fitting, key=self._gaps.__getitem__)
            if rest := self._gaps.pop(offset) - size:
                self._gaps[offset + size] = rest
            return offset
        self.end -= self._gaps.pop(self._gap_before(self.end), 0)
        return self.fresh(size)

    def free(self, offset: int, size: int) -> None:
        start, end = self._gap_before(offset), offset + size + self._gaps.pop(offset + size, 0)
        self._gaps.pop(start, None)
        self._gaps[start] = end - start

    def _gap_before(self, offset: int) -> int:
        """Return the start of the free run that ends at the offset, or the offset itself if there is none."""
        return next((start for start, size in self._gaps.items() if start + size == offset), offset)
