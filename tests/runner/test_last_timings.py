"""The order of the sustained loads, and which of them measure energy."""

import engine
from engine.runner.predictor import Predictor
from tests.helpers import gemm_list


def loads(monkeypatch, workload, **options):
    seen, real = [], Predictor.sustain

    def sustain(self, plan, with_energy):
        seen.append((plan.id, with_energy))
        return real(self, plan)

    monkeypatch.setattr(Predictor, "sustain", sustain)
    engine.profile(workload, device="h100", backend="cublas,best", error=False, **options)
    return seen


def test_each_dtypes_fastest_pass_goes_first_and_has_the_energy(monkeypatch):
    assert loads(monkeypatch, "mlp", dtype="tf32,fp16") == [
        ("best/full/fp16", True),
        ("cublas/none/fp16", False),
        ("best/full/tf32", True),
        ("cublas/none/tf32", False),
    ]


def test_a_list_has_no_energy(monkeypatch):
    assert [with_energy for _, with_energy in loads(monkeypatch, gemm_list({"m": 64, "n": 64, "k": 64}))] == [False] * 2
