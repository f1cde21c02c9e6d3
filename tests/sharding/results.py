"""Results of split models, for the tests of their views."""

from functools import cache

import engine
from tests.sharding.splits import SPLITS


@cache
def predicted(name, error=False):
    return engine.profile(SPLITS[name](), device="h100", error=error)


def as_measured(result):
    """Return the result as if the rank's own steps had been measured in the pass, at just their predicted times."""

    def step(own):
        is_own = own.kind not in ("communication", "bubble")
        return own.model_copy(update={"source": "measured", "in_pass_us": own.time_us}) if is_own else own

    def variant(own):
        steps = list(map(step, own.steps))
        return own.model_copy(update={"source": "measured", "in_pass_us": own.steps_time_us, "steps": steps})

    environment = result.environment | {"gpu": "NVIDIA H100"}
    return result.model_copy(update={"variants": list(map(variant, result.variants)), "environment": environment})
