"""The profile of the GPU that a result is of."""

from engine.errors import InputError
from engine.importers.caveats import profile_for
from engine.importers.recording import Gpu
from engine.result.schema import Result, Variant
from engine.simulate.catalogue import named_profile
from engine.simulate.profile import Profile


def profile_name(variant: Variant) -> str | None:
    """The one that it was predicted for, or that its trace was ranked by."""
    name = variant.options.get("profile") or (variant.device if variant.source == "predicted" else None)
    return name if isinstance(name, str) else None


def own_profile(result: Result, variant: Variant) -> tuple[Profile | None, list[str]]:
    """With what the user must know about the choice."""
    if name := profile_name(variant):
        try:
            return named_profile(name), []
        except InputError:
            return None, []
    gpu, capability, sms = map(result.environment.get, ("gpu", "capability", "sms"))
    return profile_for(Gpu(gpu if isinstance(gpu, str) else None, capability, sms), is_amd=False)
