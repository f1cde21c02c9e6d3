"""Fusion savings as terminal tables, against both baselines."""

from collections.abc import Sequence

from rich.console import Console

from engine.analysis.summary import BASELINES, Saved, against, baselines, fold_savings, totals_by_rule
from engine.cli.table import Row, largest, number, print_side_by_side, print_table, size
from engine.result.schema import Variant

_OUTCOMES = {
    "faster": "faster",
    "slower": "SLOWER",
    "same": "no change",
    "not_fused": "not fused",
    "unknown": "unknown",
}
_COLUMNS = ("none", "framework")


def print_site_savings(variant: Variant, console: Console) -> None:
    """A rule that counts against both baselines saves the same against each, so it has one row."""
    shown_baselines = [baseline for baseline in _COLUMNS if baseline in baselines(variant)]
    folds = {
        baseline: {(s.site, s.rule, s.outcome, s.reason): s for s in fold_savings(against(variant, baseline))}
        for baseline in shown_baselines
    }
    folded = list({key: saving for fold in folds.values() for key, saving in fold.items()}.items())
    if not folded:
        return

    def row(labels: Row, sites: int, saved: Saved, counts_against: Sequence[str]) -> Row:
        times = (number(saved.time_us) if baseline in counts_against else "" for baseline in folds)
        return (*labels, f"{sites:,}", *times, number(saved.kernels, ",d"), size(saved.bytes))

    # Losses and refusals are what a reader would not guess, so they are the last to be cut.
    kept = largest(s.saved.time_us if s.outcome in ("faster", "same") else None for _, s in folded)
    shown = [folded[index] for index in kept]
    rows = [
        row((s.site, s.rule, _OUTCOMES[s.outcome]), s.sites, s.saved, [b for b in folds if key in folds[b]])
        for key, s in shown
    ]
    for baseline in folds:
        savings = against(variant, baseline)
        rows.append(row(("all", "", ""), len({saving.site for saving in savings}), Saved.by(savings), [baseline]))
    title = f"Fusion savings of {variant.id} on its own backend, {variant.source}"
    times = (f"us saved vs\n{baseline}" for baseline in folds)
    headers = ("site", "rule", "outcome", "sites", *times, "kernels\nsaved", "traffic\nsaved")
    dispensable = ("traffic\nsaved", "sites", "kernels\nsaved")
    print_table(console, title, headers, rows, 3, dispensable, len(folded) - len(shown))
    reasons = dict.fromkeys(f"{s.site}: the {s.rule} did not fuse, because {s.reason}." for _, s in shown if s.reason)
    if reasons:
        console.print(*reasons, sep="\n", end="\n\n", soft_wrap=True)


def print_rule_savings(variants: Sequence[Variant], console: Console) -> None:
    """`framework` comes last, nearest to the end of the report."""
    for baseline in _COLUMNS:
        by_rule = {v.id: totals_by_rule(savings) for v in variants if (savings := against(v, baseline))}
        if not by_rule:
            continue
        rules = list(dict.fromkeys(rule for totals in by_rule.values() for rule in totals))
        columns = {
            variant.id: [
                *(number(totals[rule].time_us) if rule in totals else "" for rule in rules),
                number(Saved.by(against(variant, baseline)).time_us),
            ]
            for variant in variants
            if (totals := by_rule.get(variant.id))
        }
        title = f"us saved against {baseline} ({BASELINES[baseline]}), {variants[0].source}"
        print_side_by_side(console, title, "rule", [*rules, "all"], columns)
