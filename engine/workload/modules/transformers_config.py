"""This turns a config's keys into transformers' own config and class. Only code that is in transformers ever runs."""

from itertools import cycle, islice
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from engine.base.errors import InputError
from engine.base.values import MAX_LAYERS, shown
from engine.workload.configs.keys import Config
from engine.workload.configs.task_heads import architecture_head

# These keys could have code or kernels fetched from the Hub, as could those that start with an underscore.
_NEVER_PASSED = ("auto_map", "trust_remote_code", "attn_implementation", "experts_implementation",
                 "quantization_config", "custom_pipelines", "use_pretrained_backbone")  # fmt: skip
_GENERATING = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
_TASKS = {
    "lm": (*_GENERATING, "MASKED_LM", "CAUSAL_LM"),
    "classifier": ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION", "VIDEO_CLASSIFICATION"),
}
_DEPTHS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers", "num_layers", "n_layers")
_DEEPEST = 4


def their_config(config: Config) -> Any:
    named, family = _named_class(config), config.text("model_type") if config.has("model_type") else ""
    by_lower_name = {name.lower(): name for name in transformers.CONFIG_MAPPING.keys()}  # noqa: SIM118 - it is lazy
    if family not in by_lower_name and not (named and family):
        own_code = ", and the repository's own code is never run" if config.has("auto_map") else ""
        raise config.error(
            "model_type",
            f"is not a family that gemmscope or transformers {transformers.__version__} has{own_code}; upgrade "
            "transformers, or build the model in a function and run model.py:build",
        )
    kind = transformers.CONFIG_MAPPING[by_lower_name[family]] if family in by_lower_name else named.config_class
    values = _without_code(dict(config.written), config)
    values = {key: value for key, value in values.items() if key.strip().lower() not in ("model_type", "architectures")}
    try:
        return kind.from_dict(_with_floats(values, kind))
    except Exception as error:  # each family has its own rules
        raise InputError(f"{config.source}: transformers rejects the config: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    return shown(" ".join(str(error).split()), 300) or type(error).__name__


def _with_floats(values: dict[str, Any], kind: Any) -> dict[str, Any]:
    """JSON's 30 and 30.0 are one number, but transformers takes only the second for a field that is a float."""
    types = {name: str(field.type) for name, field in getattr(kind, "__dataclass_fields__", {}).items()}
    floats = {name for name, text in types.items() if "float" in text and "int" not in text}
    return {key: float(value) if key in floats and type(value) is int else value for key, value in values.items()}


def _without_code(value: Any, config: Config) -> Any:
    if isinstance(value, list):
        return [_without_code(item, config) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])  # transformers saves them so
    for key in _DEPTHS:
        if isinstance(value.get(key), int) and value[key] > MAX_LAYERS:
            raise InputError(f"{config.place(key)} ({shown(value[key])}) is over the limit of {MAX_LAYERS:,} layers")
    kept = (key for key in value if key not in _NEVER_PASSED and not key.startswith("_"))
    return {key: _without_code(value[key], config) for key in kept}


def _named_class(config: Config) -> Any:
    name = config.get("architectures")[0].strip() if config.texts("architectures") else ""
    found = getattr(transformers, name, None) if name.isidentifier() and name[0].isupper() else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and getattr(found, "config_class", None) else None


def their_class(config: Config, theirs: Any, task_head: str | None) -> tuple[Any, Any]:
    """Return the class with the config that it takes, which for one tower of a model is a section of the whole."""
    named, implied = _named_class(config), architecture_head(config) if config.texts("architectures") else None
    if named and task_head in (None, implied):
        fitting = next((each for each in sections(theirs) if isinstance(each, named.config_class)), None)
        if fitting is not None:
            return named, fitting
    head = task_head or implied or "none"
    tasks = [f"MODEL_FOR_{task}_MAPPING" for task in _TASKS.get(head, ())] or ["MODEL_MAPPING"]
    if head == "lm" and getattr(theirs, "is_decoder", False):
        tasks.remove("MODEL_FOR_MASKED_LM_MAPPING")
    mappings = [getattr(modeling_auto, task) for task in tasks if hasattr(modeling_auto, task)]
    found = next((mapping[type(theirs)] for mapping in mappings if type(theirs) in mapping), None)
    if found is None:
        raise InputError(
            f"{config.source}: transformers has no {theirs.model_type} model with task_head {head}; choose another "
            "head, or name one of its classes in architectures"
        )
    found = found[0] if isinstance(found, tuple | list) else found
    if not task_head and config.texts("architectures"):
        config.note(f"transformers has no {shown(config.get('architectures')[0])}, so its {found.__name__} is run.")
    elif not task_head:
        config.note("The config names no architecture, so there is no head; set task_head for one.")
    return found, next((each for each in sections(theirs) if isinstance(each, found.config_class or object)), theirs)


def sections(theirs: Any, depth: int = 0) -> list[Any]:
    """Return the config, followed by the configs within it."""
    inner = (each for each in vars(theirs).values() if isinstance(each, transformers.PreTrainedConfig))
    return [theirs, *(found for each in inner if depth < _DEEPEST for found in sections(each, depth + 1))]


def text_section(theirs: Any) -> Any:
    """Return the config of the text model, or of its decoder, where that is a section of its own."""
    names = ("decoder", "text_config", "llm_config", "language_config", "thinker_config")
    inner = (getattr(theirs, name, None) for name in names)
    found = next((each for each in inner if isinstance(each, transformers.PreTrainedConfig)), None)
    return theirs if found is None else text_section(found)


def set_layers(theirs: Any, layers: int) -> bool:
    """Give the text model, or its decoder, so many layers. Return False if it has no one stack of them."""
    stack = text_section(theirs)
    key = next((key for key in _DEPTHS if isinstance(getattr(stack, key, None), int)), None)
    if key is None or hasattr(stack, "depths"):
        return False
    before = getattr(stack, key)
    for name, value in vars(stack).items():
        if isinstance(value, list | tuple) and len(value) == before and ("layer" in name or before > _DEEPEST):
            vars(stack)[name] = list(islice(cycle(value), layers))
    if getattr(stack, key) != layers:  # some families count a list of their layers
        setattr(stack, key, layers)
    return bool(getattr(stack, key) == layers)
