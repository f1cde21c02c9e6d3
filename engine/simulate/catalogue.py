"""Find profiles: those that ship, those that `calibrate` keeps for a user, datasheets, and files."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from engine.base.errors import InputError, suggest
from engine.base.files import home, read_text
from engine.base.values import shown
from engine.result.measurements import Measurements
from engine.result.profile import FORMAT, TRUSTED, Fit, Profile
from engine.result.specs import usual_name
from engine.result.stored import WAY_OUT, claims_type, parse_stored
from engine.simulate.classify import kinds_or_blank
from engine.simulate.datasheets import DATASHEET_GPUS, datasheet_profile, parse_description
from engine.simulate.kind import Kind
from engine.simulate.kinds import KINDS
from engine.simulate.trees import FEATURES, feature_names
from engine.simulate.work import Table

_SHIPPED = Path(__file__).parent / "profiles"
_MAX_FILE_MIB = 16
"""A profile or a GPU's description is at most this large. Those that ship have about 0.5 MB."""
MEASUREMENTS_SUFFIX = ".measurements.json"
RESERVED_NAMES = frozenset({"a100", "a6000", "b200", "h100", "h200", "l4", "l40s", "rtx3090", "rtx4090", "t4"})
"""These have always shipped. A user may have kept a profile under any other name, so never add to them."""


def user_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or home() / ".local" / "share") / "gemmscope" / "profiles"


def shipped_files() -> dict[str, Path]:
    return {file.stem: file for file in sorted(_SHIPPED.glob("[!.]*"))}  # macOS leaves .DS_Store files


def user_files() -> dict[str, Path]:
    """Return the user's profiles by name, without any whose name is reserved."""
    files = (file for file in sorted(user_folder().glob("*.json")) if not file.name.endswith(MEASUREMENTS_SUFFIX))
    return {file.stem.lower(): file for file in files if file.stem.lower() not in RESERVED_NAMES}


def is_shipped(name: str) -> bool:
    """Return whether the name stands for a profile that ships, and not for one of the user's that hides it."""
    name = name.lower()
    return name in shipped_files() and (name in RESERVED_NAMES or name not in user_files())


def profile_names() -> list[str]:
    """Return every name that `--device` predicts for. A user's profile hides any other of the same name."""
    return list({**shipped_files(), **user_files(), **DATASHEET_GPUS})


@cache
def shipped(name: str) -> Profile:
    """Return a profile that ships. The tests check those files as they would a user's, so a run need not."""
    file = shipped_files()[name]
    return (
        Profile.model_validate_json(file.read_bytes(), context=TRUSTED)
        if file.suffix == ".json"
        else read_profile(file)
    )


def load_profile(name: str) -> Profile:
    """Return the profile that has this name, or is in this file."""
    if is_shipped(name):
        return shipped(name.lower())
    if os.path.exists(name):  # noqa: PTH110 - Path raises on a name too long
        return read_profile(Path(name))
    if profile := named_profile(name):
        return profile
    if alike := [each for each in profile_names() if _letters(each) == _letters(name)]:
        return load_profile(alike[0])
    choices = ["auto", "cuda", *profile_names()]
    meant = usual if (usual := usual_name(name)) in choices else name.lower()  # by spelling, an h800 is nearest an h200
    raise InputError(f"device ({shown(name)}) is no profile's name or file; {suggest(meant, choices)}")


def _letters(name: str) -> str:
    """People write one card as rtxpro6000, rtx_pro_6000 and RTX PRO 6000."""
    return re.sub(r"[-_ ]", "", name.lower())


def named_profile(name: str) -> Profile | None:
    """Return the profile of this name, if any. A result gives the name, so it is never taken for a path."""
    if is_shipped(name):
        return shipped(name.lower())
    if file := user_files().get(name.lower()):
        return read_profile(file)
    return datasheet_profile(name.lower()) if name.lower() in DATASHEET_GPUS else None


def read_profile(path: Path) -> Profile:
    """Read a stored profile, or a few lines that describe a GPU."""
    text = read_text(path, _MAX_FILE_MIB)
    if not claims_type(text):
        # Descriptions that are listed themselves could be like each other in a circle.
        listed = user_files() if path.parent == user_folder() else {}
        known = [name for name in profile_names() if name not in listed]
        return parse_description(text, path, known, load_profile)
    profile = parse_stored(text, path, Profile, "profile", FORMAT)
    for kind, fit in profile.fits.items():
        if kind in KINDS:
            _check_fit(fit, KINDS[kind], f"{path}: fits.{kind}")
    return profile


def _check_fit(fit: Fit, kind: Kind, where: str) -> None:
    """Refuse what the format allows and the simulator cannot use."""
    for name, value in fit.constants.items():
        if name in kind.start and name.endswith(("overlap", "edge")) and not 1 <= value <= 16:
            raise InputError(f"{where}.constants.{name} ({value:g}) is not from 1 to 16; {WAY_OUT}")
    trees = {"kernels": fit.kernels} | {f"correction.{index}": tree for index, tree in enumerate(fit.correction)}
    for field, tree in trees.items():
        if unknown := set(feature_names(tree)).difference(FEATURES):
            raise InputError(f"{where}.{field} has the unknown feature {shown(min(unknown))}; {WAY_OUT}")


def read_measurements(path: Path) -> Measurements:
    """Read a calibration's measurements, all of whose kernels the simulator must have a model of."""
    run = Measurements.load(path)
    kinds = kinds_or_blank(Table.of([step.work for step in run.steps])).tolist()
    if "" in kinds:
        index = kinds.index("")
        raise InputError(
            f"{path}: steps.{index} has the kernel {shown(run.steps[index].work.kernel)}, which this gemmscope has "
            "no model of; upgrade gemmscope, or remove the step"
        )
    return run


def read_each(files: Mapping[str, Path]) -> tuple[dict[str, Profile], list[str]]:
    """Return the profiles that open, by name, and a notice for each of the others, which must not stop a command."""
    profiles, notices = {}, []
    for name, file in files.items():
        try:
            profiles[name] = read_profile(file)
        except InputError as error:
            notices.append(f"A profile was passed over: {error}.")
    return profiles, notices


def profile_of(gpu: str) -> tuple[Profile | None, list[str]]:
    """Return the user's newest calibration of the named GPU, or else the one that ships, and `read_each`'s notices."""
    kept, notices = read_each(user_files())
    own = (each for each in kept.values() if each.gpu == gpu and (each.source == "calibrated" or _has_logs(each)))
    newest = max(own, key=lambda each: (str(each.environment.get("created", "")), _has_logs(each)), default=None)
    return newest or next((profile for profile in map(shipped, shipped_files()) if profile.gpu == gpu), None), notices


def _has_logs(profile: Profile) -> bool:
    return bool(profile.links and profile.links.fit and profile.links.fit.source == "nccl-tests")
