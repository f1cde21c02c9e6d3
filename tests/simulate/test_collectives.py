"""Collectives are predicted from a profile's links. The expected times are worked by hand."""

from itertools import pairwise, product
from typing import get_args

import pytest

from engine.base.errors import InputError
from engine.graph.transfer import CollectiveName, Transfer
from engine.result.links import Curve, LinkFit, Links
from engine.result.profile import COLLECTIVES, Profile
from engine.simulate.catalogue import load_profile, profile_names, read_profile, shipped
from engine.simulate.collectives import gpus_per_node, predict_transfer, transfer_notes
from engine.simulate.datasheets import datasheet_link
from tests.tools.messages import names

MB = 10**6
MEASURED = ("a100", "h100", "h200", "b200", "b300", "l40s", "rtxpro6000")


def curve(op, ranks, library="nccl", latency_us=10, nodes=1):
    """The time is level up to 1 MB, is 1,000 us at 100 MB, and then grows at 200 GB/s."""
    knots = ((1000, latency_us), (MB, latency_us), (100 * MB, 1000))
    return Curve(op=op, library=library, ranks=ranks, nodes=nodes, gbs=200, knots=knots)


def joined(*curves, source="table", **topology):
    fit = LinkFit(source=source, low=0.9, high=1.2, curves=curves)
    return shipped("h100").with_links(Links(fit=fit, **topology), [])


def time_us(profile, *transfer, **more):
    return predict_transfer(profile, Transfer(*transfer, **more)).time_us


@pytest.fixture(scope="module")
def node():
    return joined(curve("all_reduce", 8), curve("all_reduce", 8, "vllm", 4), curve("all_to_all", 2))


@pytest.mark.parametrize(
    ("nbytes", "expected_us", "bound"),
    [(0, 10, "latency"), (MB, 10, "latency"), (10 * MB, 100, "link"), (300 * MB, 2000, "link")],
)
def test_a_curve_is_followed_before_between_and_past_its_knots(node, nbytes, expected_us, bound):
    found = predict_transfer(node, Transfer("all_reduce", nbytes, 8))
    assert (found.low_us, found.time_us, found.high_us) == pytest.approx([expected_us * f for f in (0.9, 1, 1.2)])
    assert (found.bound, found.kernels, found.outside) == (bound, 1, None)


def test_only_a_serving_all_reduce_within_a_node_is_vllms(node):
    assert time_us(node, "all_reduce", 0, 8, is_serving=True) == 4
    assert time_us(node, "all_reduce", 0, 16, is_serving=True) == time_us(node, "all_reduce", 0, 16) == 10 + 2 * 5
    assert time_us(joined(curve("all_reduce", 8)), "all_reduce", 0, 8, is_serving=True) == 10


@pytest.mark.parametrize(
    ("transfer", "expected_us", "lacking"),
    [
        (Transfer("all_reduce", 14 * MB, 4), 120, "4 ranks"),  # 21 MB on each link, as 12 MB put there on eight ranks
        (Transfer("send", 10 * MB, 2), 200, "send"),  # an all-to-all of 20 MB sends 10 MB to the other rank
        (Transfer("all_gather", 20 * MB, 8), 100, "all_gather"),  # half an all-reduce
    ],
)
def test_what_was_not_measured_is_scaled_by_the_bytes_on_a_link(node, transfer, expected_us, lacking):
    found = predict_transfer(node, transfer)
    assert found.time_us == pytest.approx(expected_us) and found.high_us > 1.5 * expected_us
    assert lacking in found.outside and lacking in transfer_notes(node, [transfer])[-1]


@pytest.mark.parametrize(
    ("transfer", "expected_us"),
    [
        (Transfer("all_reduce", 80 * MB, 32), 800 + 4 * 7 + 15 * MB / 25e3),  # 10 MB a GPU, 3/4 of it twice
        (Transfer("all_reduce", 80 * MB, 4, stride=8), 10 + 4 * 7 + 120 * MB / 25e3),  # one rank in each node
        (Transfer("all_to_all", 80 * MB, 4, stride=4), 400 + 7 + 40 * MB / 25e3),  # half stays in the node
        (Transfer("send", 80 * MB, 2, stride=8), 10 + 7 + 80 * MB / 25e3),
    ],
)
def test_past_a_node_the_network_is_added_and_said_to_be_unchecked(node, transfer, expected_us):
    cluster = joined(*node.links.fit.curves, network_gbs=25, network_latency_us=7)
    found = predict_transfer(cluster, transfer)
    assert (found.time_us, found.bound) == (pytest.approx(expected_us), "network") and "unchecked" in found.outside
    assert names(transfer_notes(cluster, [transfer])[-1], "unchecked 25 7 network_gbs")


def test_one_rank_moves_nothing(node):
    assert time_us(node, "all_reduce", MB, 1) == 0 and transfer_notes(node, [Transfer("all_reduce", MB, 1)]) == []


def test_a_users_slower_all_reduce_slows_what_the_logs_lack_but_not_the_network():
    h100 = shipped("h100")
    usual = next(c for c in h100.links.fit.curves if (c.op, c.library, c.ranks) == ("all_reduce", "nccl", 8))
    thrice = {"knots": tuple((size, 3 * each) for size, each in usual.knots), "gbs": usual.gbs / 3}
    slow = joined(usual.model_copy(update=thrice), source="nccl-tests")
    for transfer in (Transfer("all_reduce", 2**20, 8, is_serving=True), Transfer("all_gather", 2**31, 4)):
        assert time_us(slow, *transfer) == pytest.approx(3 * time_us(h100, *transfer), rel=0.01)
        assert "related" in predict_transfer(slow, transfer).outside
    # Two nodes add two hops of 5 us, and an eighth of the bytes at 50 GB/s.
    assert time_us(slow, "all_reduce", 80 * MB, 16) == pytest.approx(time_us(slow, "all_reduce", 80 * MB, 8) + 210)


def test_below_a_logs_smallest_size_the_time_falls_to_the_usual_latency():
    large = Curve(op="all_reduce", library="nccl", ranks=8, gbs=100, knots=((1000 * MB, 10_000),))
    found = predict_transfer(joined(large, source="nccl-tests"), Transfer("all_reduce", 8, 8))
    assert found.time_us == pytest.approx(time_us(shipped("h100"), "all_reduce", 8, 8), rel=0.001)
    assert "larger" in found.outside


@pytest.mark.parametrize("name", [*profile_names(), "logged"])
def test_times_never_fall_as_bytes_grow(name):
    logged = joined(curve("all_reduce", 4), curve("all_gather", 16, nodes=2), source="nccl-tests")
    profile = logged if name == "logged" else load_profile(name)
    for op, ranks, is_serving in product(get_args(CollectiveName), (2, 3, 8, 24), (False, True)):
        times = [time_us(profile, op, int(3**power), ranks, 1, is_serving) for power in range(24)]
        assert times[0] > 1 and all(after >= before for before, after in pairwise(times))


@pytest.mark.parametrize("name", MEASURED)
def test_a_measured_gpu_has_its_score_and_stays_under_its_links_bandwidth(name):
    profile = shipped(name)
    (score,) = (each for each in profile.accuracy if each.cases == COLLECTIVES)
    assert score.mean < 0.08 and 0.85 <= score.covered <= 0.95 and "aiconfigurator" in profile.links.fit.credit
    gbs = 1000 * MB / time_us(profile, "all_reduce", 1000 * MB, 2) / 1e3
    assert 0.55 < gbs / datasheet_link(profile.gpu, profile.specs.capability)[1] < 1


@pytest.mark.parametrize(
    ("gpu", "capability", "gbs"),
    [
        ("NVIDIA A100-SXM4-40GB", 80, 300),
        ("NVIDIA A800-SXM4-80GB", 80, 200),
        ("NVIDIA A100 80GB PCIe", 80, 32),
        ("NVIDIA H800", 90, 200),
        ("NVIDIA H800 PCIe", 90, 64),
        ("NVIDIA H100 NVL", 90, 64),
        ("NVIDIA H20-3e", 90, 450),
        ("NVIDIA GeForce RTX 4090", 89, 32),
        ("NVIDIA GeForce RTX 5090", 120, 64),
        ("Tesla T4", 75, 16),
    ],
)
def test_a_gpus_form_tells_its_link(gpu, capability, gbs):
    assert datasheet_link(gpu, capability)[1] == gbs


def test_a_profile_without_links_borrows_them_and_says_so():
    h100, transfer = shipped("h100"), Transfer("all_reduce", 200 * MB, 8)
    same, cut = (Profile(name="x", gpu=gpu, source="specifications", specs=h100.specs) for gpu in (h100.gpu, "H800"))
    assert predict_transfer(same, transfer) == predict_transfer(h100, transfer)
    assert "borrowed from the profile h100" in transfer_notes(same, [transfer])[0]
    assert time_us(cut, *transfer) == pytest.approx(time_us(shipped("a100"), "all_reduce", 300 * MB, 8))
    assert "200 GB/s" in transfer_notes(cut, [transfer])[0] and predict_transfer(cut, transfer).outside


def test_a_description_sets_the_network_and_keeps_the_fits(tmp_path):
    (tmp_path / "pod.yaml").write_text("like: H100\ngpus_per_node: 4\nnetwork_gbs: 12.5")
    pod, h100 = read_profile(tmp_path / "pod.yaml"), shipped("h100")
    assert (pod.name, pod.fits, gpus_per_node(pod), gpus_per_node(h100)) == ("pod", h100.fits, 4, 8)
    assert time_us(pod, "all_reduce", 50 * MB, 8) == pytest.approx(time_us(h100, "all_reduce", 50 * MB, 4) + 10 + 1000)


def test_a_described_link_replaces_the_usual_one(tmp_path):
    specs = "capability: 8.6\nsms: 72\nclock_mhz: 1695\nmemory_gib: 22\nbandwidth_gbs: 600\nl2_mib: 6\npower_w: 150"
    for text in (f"{specs}\npeak_tflops: {{fp16: 125}}", "like: h100"):
        (tmp_path / "card.yaml").write_text(f"{text}\nlink_gbs: 1800")
        found = time_us(read_profile(tmp_path / "card.yaml"), "all_gather", 100 * MB, 8)
        assert found == pytest.approx(time_us(shipped("b200"), "all_gather", 50 * MB, 8))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("like: h1000", "like h1000 h100"),
        ("like: h100\nnetwork_gbs: 400000", "network_gbs unit"),
        ("like: h100\ngpus_per_node: 0", "gpus_per_node"),
        ("like: h100\nnetwork_gb: 5", "network_gb network_gbs"),
    ],
)
def test_a_bad_description_is_explained(tmp_path, text, named):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        read_profile(tmp_path / "pod.yaml")
    assert names(str(error.value), f"pod.yaml {named}")


def test_a_stored_curve_that_falls_is_refused(tmp_path, node):
    node.model_copy(update={"fits": {}}).save(tmp_path / "node.json")
    assert read_profile(tmp_path / "node.json").links == node.links
    (tmp_path / "node.json").write_text((tmp_path / "node.json").read_text().replace("1000.0]", "1.0]"))
    with pytest.raises(InputError, match=r"links\.fit\.curves\.0.*do not fall"):
        read_profile(tmp_path / "node.json")
