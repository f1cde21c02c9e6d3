"""`timm:NAME` is tried on a stand-in with the part of timm's interface that is used."""

import sys
from types import ModuleType

import pytest
from torch import nn

import gemmscope
from engine.workload.programs.graph import program_graph

SIZES = {"small_net": False, "small_vit": True}


def create_model(name, pretrained=True, num_classes=10, **options):
    assert not pretrained and (SIZES[name] or not options)
    side = options.get("img_size", 8)
    pool = nn.Identity() if SIZES[name] else nn.AdaptiveAvgPool2d(2)
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), pool, nn.Flatten(), nn.Linear(side * side // 4, num_classes))
    model.pretrained_cfg = {"input_size": (3, 8, 8), "fixed_input_size": SIZES[name]}
    return model


@pytest.fixture(autouse=True)
def timm(monkeypatch):
    module = ModuleType("timm")
    vars(module).update(__version__="1.0", create_model=create_model, list_models=lambda: list(SIZES))
    module.is_model = lambda name: name.rpartition("/")[2] in SIZES
    monkeypatch.setitem(sys.modules, "timm", module)


@pytest.mark.parametrize(
    ("name", "settings", "products"),
    [
        ("small_net", {}, 4 * 4 * 48 + 16 * 10),
        ("small_net", {"batch": 3, "image": 16, "classes": 2}, 3 * (16 * 4 * 48 + 16 * 2)),
        ("small_vit", {"image": "16"}, 16 * 4 * 48 + 64 * 10),
    ],
)
def test_its_sizes(name, settings, products):
    program = gemmscope.load(f"timm:{name}", **settings)
    assert (program.name, program.dtype, program_graph(program).flops) == (name, "fp16", 2 * products)


def test_the_channels_can_be_last():
    program = gemmscope.load("timm:small_net", channels_last=True, batch=2)
    assert program.tensors[0].strides == (192, 1, 24, 3)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("smal_net", {}, "did you mean small_net"),
        ("hf-hub:timm/small_net", {}, "has no model"),
        ("small_net", {"layers": 2}, "layers cannot be set"),
        ("small_net", {"image": [1, 2, 3]}, "height, width"),
    ],
)
def test_a_mistake_is_named(name, settings, message):
    with pytest.raises(gemmscope.InputError, match=message):
        gemmscope.load(f"timm:{name}", **settings)


def test_without_timm_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(gemmscope.MachineError, match="pip install timm"):
        gemmscope.load("timm:small_net")
