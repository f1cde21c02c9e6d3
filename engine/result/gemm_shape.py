"""A GEMM's shape, as a result stores it."""

from engine.result.record import Record, Size


class GemmShape(Record):
    m: Size
    n: Size
    k: Size
    batch: Size = 1
    trans_x: bool = False
    trans_w: bool = False
