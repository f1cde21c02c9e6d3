import json

from tests.helpers import ROOT


def test_the_manual_quotes_the_recorded_comparison():
    manual = (ROOT / "docs" / "pytorch.md").read_text()
    rows = json.loads((ROOT / "benchmarks" / "h100_pytorch.json").read_text())["rows"]
    assert len(rows) == 3
    for row in rows:
        names = ("eager", "torch.compile", "cublaslt/framework", "best/full")
        times = " | ".join(f"{row['contenders'][name]['time_us']:,.0f}" for name in names)
        assert f"| {times} | {row['speedup']:.3f} |" in manual
        assert f"| {row['framework_gemms_over_eager']:.3f} | {row['framework_over_eager']:.3f} |" in manual
