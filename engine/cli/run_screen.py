"""This module puts a run on one screen: the fastest variant, the others, where the time goes, and what to change."""

import math
from collections.abc import Iterator
from dataclasses import replace

from engine.analysis.budget import budget_lines
from engine.analysis.context import headline
from engine.analysis.error_summary import coverages, covered_error
from engine.analysis.folded_savings import BASELINES, Saved, against, saved_us_by_rule, stage_remarks
from engine.analysis.summary import fold_steps, is_untimed_collective, shape_text
from engine.analysis.trace_summary import brief
from engine.base.training_fields import SPLIT_FIELDS, TRAINING_FIELDS, TrainableFields
from engine.base.units import time_text, with_human_times
from engine.cli.advice_screen import top_advice
from engine.cli.cells import Row, counted, duration, energy, interval, number, share, size
from engine.cli.layout import Line
from engine.cli.notes import FRAMEWORK, alarms, screen_notes
from engine.cli.screen import Part, Room, Screen, sentences, table
from engine.cli.step_summary import kinds_text, longest_steps
from engine.cli.training_screen import layers_part, memory_part, percent
from engine.result.figures import SAME_WITHIN
from engine.result.in_pass import shown_source, shown_sum_us
from engine.result.optimizer_steps import ops_text
from engine.result.parallel import parallel_lines
from engine.result.programs import EAGER_MEANING, count_text, is_eager, is_program, main_program_lines
from engine.result.schema import Result, Saving, Variant
from engine.result.training import is_planned_training
from engine.runner.eager_savings import ADDED, EPILOGUE, OTHER_KERNEL, PACKING, REMOVED, UNCHANGED
from engine.tools.standing import fits, is_tie, leaders, subject

_LEAST_VARIANTS, _MOST_VARIANTS = 5, 12
_MOST_RULES = 3
_SIZES = ("mode", "batch", "seq_len", "context", "layers", *SPLIT_FIELDS, *TRAINING_FIELDS)
_UNREMARKABLE = (
    *(("mode", "forward"), ("tensor_parallel", 1)),
    *((field, TrainableFields.model_fields[field].default) for field in TRAINING_FIELDS),
)
_BASELINES = {"eager": BASELINES["eager"], "framework": FRAMEWORK, "none": "no fusion"}
_EAGER_CHANGES = {
    OTHER_KERNEL: "swapped kernels",
    EPILOGUE: "epilogues",
    PACKING: "joined projections",
    REMOVED: "removed calls",
    ADDED: "added steps",
    UNCHANGED: "the calls that stay PyTorch's",
}


def run_screen(result: Result, profile: str | None) -> Screen:
    """Return the run's screen. Its advice is predicted for `profile`, or else for the result's own GPU."""
    (winner, baseline), usual = leaders(result), subject(result)
    variants = _variants(result, winner, winner if winner and is_eager(winner) else baseline, usual)
    legend = sentences([*_legend(result)], "note", least=2, has_gap=False)
    program = sentences(main_program_lines(result), "finding", least=3)
    budget = sentences([with_human_times(line) for line in budget_lines(result)], "note", least=4)
    fusion, advice = [*_fusion_lines(result, winner or usual)], top_advice(result, profile)
    if is_planned_training(usual):  # its layers, memory and advice come before all that a forward pass shows too
        body = [
            *(replace(variants, least=3), replace(legend, least=1), replace(program, least=0), budget),
            *(layers_part(usual), memory_part(usual), replace(_steps(usual), least=0)),
            sentences([*advice, *fusion], "finding"),
        ]
    else:
        body = [variants, legend, program, budget, _steps(usual), sentences([*fusion, *advice], "finding", least=3)]
    context = [_workload_text(result), *filter(None, [" ".join(parallel_lines(winner or usual))])]
    return Screen(_finding(result, winner, baseline), context, alarms(result), body, screen_notes(result))


def _finding(result: Result, winner: Variant | None, baseline: Variant | None) -> str:
    name = result.workload.get("name") or "unnamed workload"
    name, where = brief(name), headline(result).removeprefix(f"{name}, ")
    if winner is None:
        has_sound = any(variant.status == "ok" for variant in result.variants)
        lack = "keeps to the error budget" if has_sound and result.error_budget else "gives a sound output"
        return f"{name}: no variant {lack}, {where}."
    each = " a training step" if is_planned_training(winner) else ""
    verb = "takes" if fits(winner) else "does not fit, and would take"
    text = f"{name} {verb} {duration(winner.time_us)}{each} as {winner.id}, {where}"
    if baseline is None or not (baseline.time_us and winner.time_us):
        return f"{text}."
    other = f"{baseline.id} ({time_text(baseline.time_us)})"
    if is_tie(result, winner, baseline):
        return f"{text}: no clear difference from {other}."
    return f"{text}: {baseline.time_us / winner.time_us:.2f}x as fast as {other}."


def _workload_text(result: Result) -> str:
    fields = result.workload
    known = {key: fields[key] for key in _SIZES if isinstance(fields.get(key), int | str)}
    told = {key: value for key, value in known.items() if (key, value) not in _UNREMARKABLE}
    sizes = [f"{key} {'false' if value is False else value}" for key, value in told.items()]
    if fields.get("kind") == "gemm":
        sizes = [f"a list of {counted(len(fields.get('gemms', ())), 'GEMM')}"]
    if is_program(result) and isinstance(calls := fields.get("calls"), list):
        sizes = [f"a PyTorch program of {counted(len(calls), 'call')}", *sizes]
    if parameters := result.variants[0].parameters:
        sizes.append(f"{count_text(parameters)} parameters")
    if fields.get("lora") and (trained := result.variants[0].trained_parameters):
        sizes.append(f"{count_text(trained)} trained by LoRA")
    flops = result.variants[0].flops or 0
    unit, scale = next(((u, s) for u, s in (("T", 1e12), ("G", 1e9), ("M", 1e6)) if flops >= s), ("k", 1e3))
    where = " on the busiest GPU" if result.variants[0].parallel else ""
    return f"Workload: {', '.join([*sizes, f'{flops / scale:,.1f} {unit}FLOP'])}{where}."


def _variants(result: Result, winner: Variant | None, baseline: Variant | None, usual: Variant) -> Part:
    """Return the table of variants. A long one keeps those named elsewhere, each failure and each dtype's fastest."""
    by_time = sorted(result.variants, key=lambda variant: variant.time_us or math.inf)
    kinds = [{key(v): v for v in reversed(by_time)}.values() for key in (_trouble, lambda v: v.dtype)]
    ranked = list(dict.fromkeys(v.id for v in (winner, baseline, usual, *kinds[0], *kinds[1], *by_time) if v))
    is_list = result.workload.get("kind") == "gemm"

    def row(v: Variant) -> Row:
        speed = f"{baseline.time_us / v.time_us:.2f}x" if baseline and baseline.time_us and v.time_us else ""
        found, covered = v.prediction, covered_error(v, is_list)
        return (
            v.id,
            f"{'summed ' if v.summed_blocks else ''}{duration(v.time_us)}",
            interval(v.time_us, found.low_us, found.high_us) if found and v.source == "predicted" else "",
            "" if v.spread_us is None else share(v.spread_us, v.time_us, ".1%"),
            "baseline" if v is baseline else speed,
            *((number(v.tokens_per_s, ",.0f"), percent(v.mfu)) if is_planned_training(v) else ("", "")),
            number(v.kernels, ",d"),
            size(v.memory_bytes),
            energy(v.energy_j) if v.energy_j else "",
            f"*{covered.error:.1e}" if covered else number(v.error, ".1e"),
            _trouble(v),
        )

    def draw(count: int, room: Room) -> list[Line]:
        headers = (
            "variant",
            "time",
            "90% within",
            "spread",
            "speed",
            "tokens/s",
            "MFU",
            "kernels",
            "memory",
            "energy",
            "error",
            "",
        )
        spare = ["kernels"] if is_planned_training(usual) else []
        rows = [row(variant) for variant in by_time if variant.id in ranked[:count]]
        return table(room, "", headers, rows, 1, (*spare, "spread", "energy", "90% within", "speed"))

    return Part(draw, "variant", len(ranked), _LEAST_VARIANTS, _MOST_VARIANTS)


def _trouble(variant: Variant) -> str:
    return variant.status.upper() if variant.status != "ok" else "" if fits(variant) else "TOO LARGE"


def _legend(result: Result) -> Iterator[str]:
    is_list, (coverage, *lacks) = result.workload.get("kind") == "gemm", coverages(result.variants)
    if covered := next(filter(None, (covered_error(variant, is_list) for variant in result.variants)), None):
        yield f"* The error is {coverage.source} at {covered.layer}, not at the output, because {covered.reason}."
    elif coverage.description:
        text = coverage.description
        yield f"Error against float64: {text[0].lower()}{text[1:]}" if coverage.source else text
    yield from (each.description for each in lacks if each.description and not each.source)
    if eager := next(filter(is_eager, result.variants), None):
        yield f"{eager.backend}/{eager.fusion} is {EAGER_MEANING}."
    if usual := next((variant for variant in result.variants if variant.fusion == "framework"), None):
        has_im2col = any(step.kind == "im2col" for step in usual.steps)
        yield f"framework is {FRAMEWORK}{', with im2col where PyTorch uses cuDNN' if has_im2col else ''}."


def _steps(variant: Variant) -> Part:
    folded = [step for step in fold_steps(variant) if not is_untimed_collective(step.steps[0])]
    longest = longest_steps(folded)
    whole_us = shown_sum_us(variant) or sum(step.total_us or 0 for step in folded)
    rows = [
        (
            *(step.name, ops_text(step.first), shape_text(step.first.gemm), step.first.bound or ""),
            *(f"{step.calls:,}", duration(step.total_us), share(step.total_us, whole_us)),
            "" if step.status == "ok" else step.status.upper(),
        )
        for step in longest
    ]

    how = f", {shown_source(variant)}" if variant.source == "measured" else ""
    title = f"Where the time of {variant.id} goes{how}: {kinds_text(variant, whole_us) or 'unknown'}."

    def draw(count: int, room: Room) -> list[Line]:
        headers = ("step", "ops", "MxNxK", "bound by", "calls", "time", "share", "")
        return table(room, title, headers, rows[:count], 4, ("ops", "MxNxK", "calls"))

    return Part(draw, "step", len(folded), len(rows), len(rows))


def _fusion_lines(result: Result, preferred: Variant) -> Iterator[str]:
    """Say what fusion saves in the preferred variant, or else in the fastest variant that fuses anything."""
    fusing = [variant for variant in result.variants if variant.savings]
    variant = min(fusing, key=lambda v: (v is not preferred, v.time_us or math.inf), default=None)
    if variant is None:
        return
    entries = {baseline: savings for baseline in _BASELINES if (savings := against(variant, baseline))}
    if eager := entries.get("eager"):
        yield _against_eager(variant, eager)
        return
    has_legend = any(each.fusion == "framework" for each in result.variants)
    changes = [
        f"{_change_text(Saved.by(savings))} against "
        + (baseline if has_legend and baseline == "framework" else f"{baseline} ({_BASELINES[baseline]})")
        for baseline, savings in entries.items()
    ]
    if not changes:
        return
    by_rule = {rule: us for rule, us in saved_us_by_rule(next(iter(entries.values()))).items() if us}
    best, worst = (pick(by_rule, key=by_rule.__getitem__, default="") for pick in (max, min))
    rules = [f"{best} saves most, {time_text(by_rule[best])}"] if by_rule.get(best, 0) > 0 else []
    rules += [f"{worst} loses {time_text(-by_rule[worst])}"] if by_rule.get(worst, 0) < 0 else []
    why = f" Against {next(iter(entries))}, {', and '.join(rules)}." if rules else ""
    yield " ".join([f"Fusion alone, in {variant.id}, {', and '.join(changes)}.{why}", *stage_remarks(variant)])


def _against_eager(variant: Variant, savings: list[Saving]) -> str:
    by_rule = sorted((-saved_us, rule) for rule, saved_us in saved_us_by_rule(savings).items() if saved_us)
    changes = [(us, f"{_EAGER_CHANGES.get(rule, rule)} ({time_text(abs(us))})") for us, rule in by_rule]
    gains = [change for lost_us, change in changes[:_MOST_RULES] if lost_us < 0]
    least_us = SAME_WITHIN * (variant.time_us or 0)
    losses = [f" It loses most time in {change}." for us, change in changes[-1:] if us > least_us]
    most = f" Most is from {', '.join(gains)}." if gains else ""
    return f"Against torch/eager, {variant.id} {_change_text(Saved.by(savings))}.{most}{''.join(losses)}"


def _change_text(saved: Saved) -> str:
    if saved.time_us is None:
        return "saves an unknown time"
    if saved.time_us < 0:
        return f"LOSES {time_text(-saved.time_us)}"
    kernels = f" and {counted(saved.kernels, 'kernel')}" if saved.kernels and saved.kernels > 0 else ""
    return f"saves {time_text(saved.time_us)}{kernels}" if saved.time_us or kernels else "saves nothing"
