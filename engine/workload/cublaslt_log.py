"""A cuBLASLt log, among any other output, into the `Document` of a `gemm` workload."""

import re
from collections.abc import Iterable

from engine.workload.call_tally import Tally
from engine.workload.cublaslt_call import parse_call
from engine.workload.document import Document

_HOW_TO_RECORD = (
    "record a program's fp32, tf32, fp16, bf16 or fp8 GEMMs with CUBLASLT_LOG_LEVEL=2 CUBLASLT_LOG_FILE=gemms.log"
)

# A call has one Trace line at every level from 2 up. Its Api line has only addresses.
_TRACE = re.compile(r"\[cublasLt\]\[\w+\]\[Trace\]")
# cuBLAS's own calls come through entry points named after their types, such as cublasLtHSHMatmul.
_OTHER_FUNCTION = re.compile(r"\[(?!cublasLt\w*Matmul\])\w+\]")
_FAILURE = re.compile(r"\[cublasLt\]\[\w+\]\[Error\]\[cublasLt\w*Matmul\]")


def read_log(lines: Iterable[str], source: str) -> Document:
    """`lines` keep their endings. A very long one may come in pieces."""
    tally = Tally(source)
    number, failures, first_failure = 1, 0, 0
    for line in lines:
        if "][Trace]" in line:
            for record in _TRACE.split(line)[1:]:  # processes that share a file can write into each other's lines
                if not _OTHER_FUNCTION.match(record):
                    tally.add(number, parse_call, record)
        elif "][Error]" in line and _FAILURE.search(line):
            failures, first_failure = failures + 1, first_failure or number
        number += line.endswith("\n")
    document = tally.document(_HOW_TO_RECORD)
    if failures:
        document.notices.append(
            f"{source}:{first_failure}: cuBLASLt reported errors in matmul calls ({failures:,} in all); "
            "a call that failed is counted if it has a Trace line"
        )
    return document
