from benchmarks.other_training import KEPT, case_of
from engine.result.benchmark import Bench
from engine.tools.bench.cases import case_row

NAMING = {"name", "group", "dtype", "m", "n", "k", "batch", "trans_x", "trans_w", "epilogue"}


def test_each_kept_row_gives_the_case_that_it_was_measured_on():
    rows = Bench.load(KEPT).rows
    assert {row.group for row in rows} == {"lora", "gradient"}
    for row in rows:
        again = case_row(case_of(row), status="skipped", note="it was not run")
        assert again.model_dump(include=NAMING) == row.model_dump(include=NAMING)
