"""Download single files of a model that `hf:org/name` names on the Hugging Face Hub."""

from pathlib import Path

from engine.base.errors import InputError, MachineError, first_line

PREFIX = "hf:"
CONFIG_FILE, MODELOPT_FILE = "config.json", "hf_quant_config.json"


def repository(name: str) -> tuple[str, str | None]:
    """Return the repository and the revision of `hf:org/name@revision`."""
    repo, _, revision = name.removeprefix(PREFIX).strip().partition("@")
    return repo, revision or None


def download_config(name: str) -> Path:
    if path := download(name, CONFIG_FILE):
        return path
    raise InputError(f"{name}: has no {CONFIG_FILE}, so it is not a transformers model")


def download_beside(name: str, config: Path, file: str) -> Path | None:
    """Return a file that few repositories have, given the cached config. The cache also knows what they lack."""
    from huggingface_hub import try_to_load_from_cache

    known = try_to_load_from_cache(repository(name)[0], file, config.parents[3], revision=config.parent.name)
    if known is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return download(name, file)
    except InputError:  # the repository is there, and a mirror does not say what it is that it lacks
        return None


def download(name: str, file: str, commit: str | None = None) -> Path | None:
    """Return the file in huggingface_hub's cache, which also serves it offline, or None if the repository lacks it."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise MachineError(f"{name}: downloading needs huggingface_hub; install the extra hf") from None
    repo, revision = repository(name)
    log_in = f"log in with `hf auth login`, or give the path of its {file}"
    try:
        return Path(hf_hub_download(repo, file, revision=commit or revision))
    except errors.HFValidationError:
        raise InputError(f"{name}: must be hf:org/name or hf:org/name@revision") from None
    except errors.GatedRepoError:
        raise InputError(f"{name}: is gated; accept its terms on the Hub and {log_in}") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name}: the repository has no such branch, tag or commit") from None
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client lets through the errors of its HTTP library, which varies by version
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            wanted = "model or revision" if revision else "model"
            raise InputError(f"{name}: no such {wanted}, or no access to it; check the name, {log_in}") from None
        raise MachineError(
            f"{name}: cannot be downloaded ({first_line(cause)}); check the network, or give the path of a {file}"
        ) from None
