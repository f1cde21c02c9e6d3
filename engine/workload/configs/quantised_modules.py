"""A quantised config names the modules that it leaves out. This finds the GEMMs that those are."""

import re
from collections.abc import Callable, Sequence
from fnmatch import translate
from typing import NamedTuple, Self

from engine.base.errors import InputError
from engine.base.values import shown
from engine.workload.configs.family import Fields
from engine.workload.configs.keys import Config

# Each GEMM of a block has its modules, as most decoders name them, and then as GPT-2's and GPT-NeoX's kin do.
_MODULES = {
    "attn.qkv": (
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_attn.qkv_proj attn.c_attn attention.query_key_value",
    ),
    "attn.out": ("self_attn.o_proj", "self_attn.out_proj attn.c_proj attention.dense"),
    "mlp.up": ("mlp.gate_proj mlp.up_proj", "mlp.gate_up_proj mlp.c_fc mlp.dense_h_to_4h"),
    "mlp.down": ("mlp.down_proj", "mlp.c_proj mlp.dense_4h_to_h"),
}
_LATENT = {
    "attn.down": ("self_attn.q_a_proj self_attn.kv_a_proj_with_mqa", "self_attn.q_proj"),
    "attn.q_up": ("self_attn.q_b_proj", ""),
    "attn.kv_up": ("self_attn.kv_b_proj", ""),
}
_EXPERTS = {
    "moe.up": ("mlp.experts.0.gate_proj mlp.experts.0.up_proj", "block_sparse_moe.experts.0.w1"),
    "moe.down": ("mlp.experts.0.down_proj", "block_sparse_moe.experts.0.w2"),
    "moe.shared.up": ("mlp.shared_experts.gate_proj mlp.shared_experts.up_proj", "mlp.shared_expert.up_proj"),
    "moe.shared.down": ("mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"),
}
_STACKS = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "transformer.h",
    "gpt_neox.layers",
)
_HEADS = ("lm_head", "language_model.lm_head")
# Python's matcher backtracks, so nested or many repeats can take hours. Those of digits are short in any name.
_REPEATED_GROUP, _REPEAT, _MOST_REPEATS = re.compile(r"\)[*+{]"), re.compile(r"(?<!\\d)(?<!9\])[*+{]|\)\?"), 3

Matcher = Callable[[str], object]


class Exclusions(NamedTuple):
    """A pattern is a module's name, a run of its dotted parts with wildcards, or a regular expression after `re:`."""

    section: Config
    key: str
    patterns: Sequence[str]
    takes_head: bool = False
    """The head is quantised unless a pattern names it."""
    targets: Sequence[str] | None = None
    """Only the modules that match these patterns are quantised."""

    @classmethod
    def of(cls, section: Config, *keys: str, takes_head: bool = False) -> Self:
        patterns = [pattern for key in keys for pattern in section.texts(key)]
        return cls(section, next(filter(section.has, keys), keys[0]), patterns, takes_head)

    def fields(self, model: Fields, note: Callable[[str], None]) -> Fields:
        """Return the `unquantised` and `head` of a model that has these fields."""
        is_excluded, is_target = self._matcher(self.patterns), self._matcher(self.targets or ["*"])

        def is_left(names: Sequence[str]) -> bool:
            return any(map(is_excluded, names)) or not any(map(is_target, names))

        roles = _MODULES | (_LATENT if model.get("latent") else {}) | (_EXPERTS if model.get("experts") else {})
        unquantised, layers = [], range(model["layers"] if self.patterns or self.targets else 0)
        for role, (parts, others) in roles.items():
            left = []
            for layer in layers:
                by_part = [is_left(_names(layer, [part, *others.split()])) for part in parts.split()]
                if any(by_part):
                    left.append(f"layer{layer}.{role}")
                if any(by_part) and not all(by_part):
                    note(f"The checkpoint quantises only a part of {role}; here all of it stays in 16 bits.")
            unquantised += [f"layer*.{role}"] if left and len(left) == len(layers) else left
        return {"unquantised": unquantised or None, "head": (self.takes_head and not is_left(_HEADS)) or None}

    def _matcher(self, patterns: Sequence[str]) -> Matcher:
        """Plain names can be tens of thousands, so they are looked up. The other patterns are few."""
        is_plain = re.compile(r"[\w.]+").fullmatch
        plain = {pattern.strip(".") for pattern in patterns if is_plain(pattern)}
        others = [self._compiled(pattern) for pattern in patterns if not is_plain(pattern)]

        def matches(name: str) -> bool:
            parts = name.split(".")
            runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
            return not plain.isdisjoint(runs) or any(each(name) for each in others)

        return matches

    def _compiled(self, pattern: str) -> Matcher:
        if not pattern.startswith("re:"):
            glob = re.compile(translate(f"*.{pattern}.*"))
            return lambda name: glob.match(f".{name}.")
        place = f"{self.section.place(self.key)} has {shown(pattern)}"
        if _REPEATED_GROUP.search(pattern) or len(_REPEAT.findall(pattern)) > _MOST_REPEATS:
            raise InputError(f"{place}, which could take too long to match; list the modules by name")
        try:
            return re.compile(pattern.removeprefix("re:")).match
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"{place}, which is no regular expression: {error}") from None


def _names(layer: int, modules: Sequence[str]) -> list[str]:
    return [f"{stack}.{layer}.{module}" for stack in _STACKS for module in modules]
