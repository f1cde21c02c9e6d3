"""A device profile: the few constants of a GPU that the model needs."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.errors import InputError, suggest
from engine.stored import read_stored
from engine.workload.values import Name

FORMAT = 1
_PROFILES = Path(__file__).parent / "profiles"

Positive = Annotated[float, Field(gt=1e-6, lt=1e9)]


class DeviceProfile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    type: Literal["profile"]
    format: int
    name: Name
    description: str
    capability: int
    sms: Annotated[int, Field(gt=0)]
    memory_gib: Positive
    l2_mib: Positive
    peak_tflops: dict[str, Positive]
    """What a large cuBLAS GEMM reaches in a burst, by dtype."""
    bandwidth_gbs: Positive
    """A large copy's, counting bytes read and written."""
    l2_bandwidth_gbs: Positive
    launch_us: Positive
    hgemm_share: Positive
    """Our kernel's main loop against the vendor's."""
    misaligned_share: Positive
    """The vendor's main loop on rows of an odd length, against its aligned one."""
    sustained_share: Positive
    """The GEMM rate that is left under the power limit."""


def load_profile(name: str) -> DeviceProfile:
    """A bundled profile by name, or a file."""
    shipped = {file.stem: file for file in sorted(_PROFILES.glob("*.json"))}
    if name.lower() not in shipped and not os.path.exists(name):  # noqa: PTH110 - Path raises on a name too long
        choices = ["auto", "cuda", *shipped]
        raise InputError(f"device ({name}) is no profile's name or file; {suggest(name, choices)}")
    return read_stored(shipped.get(name.lower(), Path(name)), DeviceProfile, "profile", FORMAT)
