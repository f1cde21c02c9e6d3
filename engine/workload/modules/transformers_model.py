"""`implementation: transformers` records that library's module for a config.

With `implementation: transformers`, a config is the class in its `architectures`, built by transformers. A repository's
own code is never run, and neither a backbone nor a kernel is taken from the Hub. The inputs have no padding and no
attention mask. It takes the settings below, and any other size must be changed in a copy of the config.

- `batch` is 1 by default.
- `seq_len` is by default 2048 for a decoder and otherwise 512, or the model's positions if those are fewer. For a model
  of speech alone it counts samples or frames, by default those of ten seconds. For a model that loops over the
  positions, such as Mamba, the default is 64.
- `encoder.seq_len` is the length of an encoder's input, which by default is `seq_len`.
- `image` is one side or `[height, width]`, by default the config's or else 224.
- `dtype` is by default the config's if that has 16 bits, and otherwise bf16.
- `mode` is `forward` by default, which keeps no cache. It can be `prefill`, `decode` or `train`, as for a transformer.
- `layers` are those of the text model, or of its decoder. A list of the layers' types is cut or repeated.
- `task_head` chooses transformers' class for `none`, `lm` or `classifier`, and `classes` sizes a classifier.
- `logits` is `last` by default, or `all`. A class without `logits_to_keep`, such as a masked LM, always gives all.

Experts run as grouped GEMMs, and a family that loops over its experts, such as Switch Transformers, is refused. A
multimodal generator runs its text model, and its other towers count among the parameters and the memory. A model that
needs both inputs, such as CLIP, gets both. Linear attention and state-space layers run as transformers' plain PyTorch,
which is far slower than their own kernels. A model that takes other inputs than tokens, images, video or audio needs a
function that builds it.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from engine.base.errors import InputError, MachineError
from engine.base.spellings import DTYPE_ALIASES
from engine.base.training_fields import TRAIN, TrainableFields
from engine.base.values import MAX_LAYERS, choice, parse_dtype, shown, whole
from engine.workload.configs.keys import Config
from engine.workload.configs.quantisation import is_quantised
from engine.workload.modules.no_downloads import no_downloads
from engine.workload.modules.settings import Settings, parse_image, parse_size
from engine.workload.modules.transformers_config import sections, set_layers, their_class, their_config
from engine.workload.modules.transformers_inputs import CACHES, Example, Sizes
from engine.workload.modules.weightless import weightless
from engine.workload.programs.record import Recorded, described, module_pass, record, torch_floats
from engine.workload.programs.schema import MAX_CALLS
from engine.workload.programs.tape import TooManyCallsError, UnrecordableError
from engine.workload.programs.training import recorded_step
from engine.workload.quantisation import NOT_APPLIED

_BUILD = "build the model and its inputs in a function, and run model.py:build"
_NEEDED_DTYPES = {"scalar type": "fp32", "inputs of BF16 type": "bf16"}
"""PyTorch's words for an op that takes only one dtype."""
_LEARNED_POSITIONS = re.compile(r"(?<!vision_model\.embeddings\.)(wpe|position_embeddings?|embed_positions)$")
_MOST_TOKENS = 1 << 24
"""A pass that is recorded from a config has at most this many tokens."""
_CALLS_OF_A_LOOP, _SHORT = 4000, 64
"""A module that makes so many calls of its own loops over the positions, and gets this length by default."""
_CAVEATS = {
    "auto_map": "The repository's own code is never run; this is transformers' model of the family.",
}


def record_transformers(config: Config, settings: Settings) -> dict[str, Any]:
    image = settings.take("patches.image", parse_image), settings.take("image", parse_image)
    sizes = Sizes(
        settings.take("batch", parse_size) or 1,
        settings.take("seq_len", parse_size),
        settings.take("encoder.seq_len", parse_size),
        image[0] or image[1],
    )
    how = settings.training()
    mode = settings.take("mode", choice("forward", "prefill", "decode", TRAIN)) or "forward"
    layers = settings.take("layers", whole(1, MAX_LAYERS))
    task_head = settings.take("task_head", choice("none", "lm", "classifier"))
    classes, logits = settings.take("classes", parse_size), settings.take("logits", choice("last", "all"))
    settings.refuse_others(
        "transformers' model",
        "other fields are for the native implementation, but a copy of the config can have other sizes",
    )
    dtype, document = settings.peek("dtype", parse_dtype) or _dtype(config), settings.document
    if how and logits == "last":
        raise document.error(("logits",), "(last) leaves a training step's loss without the others; remove it")
    if sizes.batch * max(sizes.seq_len or 2048, sizes.encoder_seq_len or 0) > _MOST_TOKENS:
        raise document.error(("batch",), f"and seq_len give over {_MOST_TOKENS:,} tokens, the limit; make one smaller")
    if is_quantised(config):
        config.note(NOT_APPLIED)
    for key, note in _CAVEATS.items():
        if config.get(key):
            config.note(note)
    with _explained(config.source), _quiet(), no_downloads():
        kind, theirs = their_class(config, their_config(config), task_head)
        if layers and not set_layers(theirs, layers):
            raise document.error(("layers",), f"cannot be set for {kind.__name__}; change a copy of the config")
        _resize(theirs, classes, sizes.image)
        model = _built(kind, theirs, dtype)
        example = Example(model, sizes)
        _check_sizes(example, model, sizes, mode, settings, config)
        run = partial(_recorded, model, mode, logits == "all", how, dtype, config.source)
        try:
            fields = run(example, MAX_CALLS if sizes.seq_len else _CALLS_OF_A_LOOP)
        except InputError as error:
            if sizes.seq_len or not isinstance(error.__cause__, TooManyCallsError):
                raise
            config.note(f"transformers' module loops over the positions, so seq_len is {_SHORT} unless it is set.")
            fields = run(Example(model, replace(sizes, seq_len=_SHORT)), MAX_CALLS)
    if how and not example.labels(next(example.candidates())):
        config.note(f"No labels are made for {type(model).__name__}, so the loss is the mean square of its outputs.")
    if example.skips_towers:
        config.note("Only the text model is run. The other towers count among the parameters and the memory.")
    return fields | {
        "recorded_with": f"{fields['recorded_with']}, transformers {transformers.__version__}",
        "notes": [*config.notes, *fields["notes"]],
    }


def _dtype(config: Config) -> str:
    """Return the config's dtype if it has 16 bits, and else bf16, since in fp16 some models test their values."""
    sections = (config, config.section("text_config"))
    names = (each.text(key) for each in sections for key in ("dtype", "torch_dtype") if isinstance(each.get(key), str))
    name = next(names, "bf16")
    if (dtype := DTYPE_ALIASES.get(name, name)) in ("fp16", "bf16"):
        return dtype
    config.note(f"The config's dtype is {shown(name)}; without a choice of dtype, it runs in bf16.")
    return "bf16"


@contextmanager
def _explained(source: str) -> Iterator[None]:
    """transformers imports a family only when it is asked for, and each family has its own rules for its sizes."""
    try:
        yield
    except (InputError, MachineError):
        raise
    except ImportError as error:
        cause = described(error.__cause__ or error)
        raise MachineError(f"{source}: transformers lacks a package that works, and raises {cause}") from error
    except Exception as error:
        raise InputError(f"{source}: transformers cannot build the model, and raises {described(error)}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Models log advice about training, and about packages that a recording does not use."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _resize(theirs: Any, classes: int | None, image: tuple[int, int] | None) -> None:
    if classes:
        theirs.num_labels = classes
    for section in sections(theirs) if image else ():
        if image and getattr(section, "image_size", None):
            section.image_size = image[0] if image[0] == image[1] else list(image)


def _built(kind: Any, theirs: Any, dtype: str) -> Any:
    with weightless():
        model = kind._from_config(theirs, dtype=torch_floats(dtype))
    for module in model.modules():  # a loop over the experts would need the router's scores
        if getattr(getattr(module, "config", None), "_experts_implementation", None) == "auto":
            module.config._experts_implementation = "grouped_mm"
    return model


def _check_sizes(example: Example, model: Any, sizes: Sizes, mode: str, settings: Settings, config: Config) -> None:
    name, document = type(model).__name__, settings.document
    is_image = bool(example.media and example.media.startswith("pixel"))
    if mode in ("prefill", "decode") and not example.keeps_cache:
        raise document.error(("mode",), f"({mode}) needs a decoder, and {name} keeps no cache; remove it")
    if sizes.image and not is_image:
        raise document.error(("image",), f"has no effect, since no image is given to {name}; remove it")
    if sizes.encoder_seq_len and not example.has_encoder:
        raise document.error(("encoder.seq_len",), f"has no effect, since {name} is one stack; set seq_len")
    if sizes.seq_len and is_image and not example.has_tokens:
        document.notices.append(f"{document.source}: seq_len is ignored, as the input is an image; set image instead")
    length = example.length + (mode == "decode")
    if example.has_tokens and example.positions and length > example.positions:
        message = f"{length:,} positions are more than the {example.positions:,} that the model has"
        if not example.skips_towers and any(_LEARNED_POSITIONS.search(path) for path, _ in model.named_modules()):
            most = example.positions - (mode == "decode")
            raise document.error(("seq_len",), f"is too long: {message}; set it to at most {most}")
        config.note(f"{message}.")


def _recorded(
    model: Any,
    mode: str,
    all_logits: bool,
    how: TrainableFields | None,
    dtype: str,
    source: str,
    example: Example,
    most_per_module: int,
) -> dict[str, Any]:
    options: dict[str, Any] = {"use_cache": mode in ("prefill", "decode")} if example.keeps_cache else {}
    if "logits_to_keep" in example.takes and not (all_logits or how):
        options["logits_to_keep"] = 1

    def run(inputs: dict[str, Any]) -> Recorded:
        floats = torch_floats(dtype)
        typed = {key: each.to(floats) if _is_floats(each) else each for key, each in inputs.items()}
        if how:
            keywords = typed | options | example.labels(inputs)
            return Recorded(recorded_step(model, (), keywords, source, None, how, None, most_per_module), None)
        return record(module_pass(model, (), typed | options), source, most_per_module=most_per_module)

    errors = []
    for inputs in example.candidates():
        try:
            recorded = run(inputs)
            break
        except InputError as error:
            if isinstance(error.__cause__, UnrecordableError):
                raise
            errors.append(error)
    else:
        takes = f"{source}: {type(model).__name__} takes {model.main_input_name}, of which no example can be made"
        cause = str(errors[0]).removesuffix(".") if errors else takes
        needed = next((name for sign, name in _NEEDED_DTYPES.items() if sign in cause), None)
        way_out = f"give --set dtype={needed}, which it may need" if needed else _BUILD
        raise InputError(f"{cause}; {way_out}")
    if mode == "decode":
        recorded = run(_next_step(example, recorded.returned, source))
    return recorded.fields | {"dtype": dtype}


def _is_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _next_step(example: Example, prefill: Any, source: str) -> dict[str, Any]:
    """Return the inputs of one decoding step, with the cache that the prefill has filled."""
    filled = next((prefill[name] for name in CACHES if name in prefill), None)
    taken = next((name for name in CACHES if name in example.takes), None)
    if filled is None or taken is None:
        raise InputError(f"{source}: mode (decode) needs a cache, and transformers' model has none; remove it")
    cache = {taken: filled}
    if not example.has_encoder:
        return {"input_ids": example.tokens(1), **cache}
    encoded = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=prefill.encoder_last_hidden_state)
    return {"decoder_input_ids": example.tokens(1), "encoder_outputs": encoded, **cache}
