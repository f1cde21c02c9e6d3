from hypothesis import given
from hypothesis import strategies as st

from engine.sweep.pareto import pareto_front, undominated
from engine.sweep.schema import Point


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=1, max_size=20))
def test_against_comparing_every_pair(costs):
    def is_beaten(row):
        return any(other != row and all(a <= b for a, b in zip(other, row, strict=True)) for other in costs)

    assert sorted(undominated(costs)) == [place for place, row in enumerate(costs) if not is_beaten(row)]


def front(*changes):
    base = {"device": "h100", "backend": "best", "fusion": "full", "status": "ok", "source": "predicted"}
    base |= {"time_us": 10, "tokens_per_s": 100, "memory_bytes": 1000, "error": 1e-3}
    return sorted(pareto_front([Point(index=i, **base | change) for i, change in enumerate(changes)]).indices)


def test_more_gpus_do_not_beat_one():
    assert front({"values": {"tensor_parallel": 1}}, {"values": {"tensor_parallel": 8}, "time_us": 2}) == [0, 1]


def test_each_objective_can_earn_a_slower_point_its_place():
    slower = {"time_us": 20}
    assert front({}, slower) == [0]
    for gain in ({"tokens_per_s": 101}, {"memory_bytes": 999}, {"error": 5e-4}):
        assert front({}, slower | gain) == [0, 1]
    assert front({}, slower | {"error": 0.999e-3}, slower | {"error": None}) == [0]


def test_unsound_points_neither_join_nor_beat():
    assert front({}, {"time_us": 1, "status": "too_large"}, {"time_us": 1, "status": "overflow"}) == [0]


def test_a_prediction_does_not_beat_a_measurement():
    assert front({}, {"time_us": 20, "source": "measured"}, {"time_us": 30, "source": "measured"}) == [0, 1]
