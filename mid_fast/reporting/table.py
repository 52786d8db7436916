"""Scores as text."""

from tabulate import tabulate

from mid_fast.evaluation.results import SCORE_NAMES, Metrics, ThresholdSummary

COLUMNS = {
    "setting": "Who queries, and what is in the gallery. Scores compare only within one setting and draw.",
    "draw": "How the gallery was chosen. With several trials, a score is their mean ± their standard deviation.",
    "rank1 to rank20": "The percent of queries with a true match among their first 1, 5, 10 or 20 results.",
    "mAP": "Mean average precision, in percent: how high all of a query's true matches rank.",
    "mINP": "Mean inverse negative penalty, in percent: how high a query's hardest true match ranks.",
    "queries, skipped": "The number of queries, and of those among them that have no match and are in no score.",
    "gallery": "The number of images, or tracks, that each query is ranked against.",
}


def setting_title(name: str) -> str:
    """A setting's key in words: `community/all/single` is "All search, single-shot (community draw)"."""
    match name.split("/"):
        case ["community" | "official" as draw, mode, shots]:
            return f"{mode.capitalize()} search, {shots}-shot ({draw} draw)"
        case ["validation", direction]:
            return f"{setting_title(direction)} (validation)"
        case [direction, note]:
            return f"{setting_title(direction)} ({note})"
    return name.replace("_", " ").capitalize()


def conditions(metrics: Metrics) -> str:
    """The words that must go with any of these scores."""
    switch = {True: "on", False: "off", None: "unknown"}
    epoch = "unknown" if metrics["epoch"] is None else f"{metrics['epoch']:g}"
    adapted = f"; the model was adapted to {metrics['adapted_to']} of these images" if metrics.get("adapted_to") else ""
    return f"epoch {epoch}, flip {switch[metrics['flip']]}, re-ranking {switch[metrics['rerank']]}{adapted}"


def score_rows(metrics: Metrics) -> list[dict[str, str]]:
    """A row for each setting, by column."""
    return [
        {
            "setting": name,
            "draw": result["draw"],
            **{
                m: f"{result[m]:.2f}" + (f" ±{result['std'][m]:.2f}" if result["trials"] > 1 else "")
                for m in SCORE_NAMES
            },
            "queries": str(result["queries"]),
            "skipped": str(result["skipped"]),
            "gallery": str(result["gallery"]),
        }
        for name, result in metrics["results"].items()
    ]


def _threshold_line(pair: str, found: ThresholdSummary | None) -> str:
    if found is None:
        return f"{pair}: there is too little data for a search's threshold."
    return (
        f"{pair}: a search with --false-alarms {found['false_alarms']:g} keeps {found['keeps']:.0%} of true matches, "
        f"in a gallery of {found['gallery']}."
    )


def threshold_lines(metrics: Metrics) -> list[str]:
    """For each direction, what a search's threshold would keep."""
    return [_threshold_line(*item) for item in metrics["thresholds"].items()]


def score_table(metrics: Metrics) -> str:
    """What the commands print."""
    table = tabulate(score_rows(metrics), "keys", disable_numparse=True)
    return "\n".join([f"Scores in percent; {conditions(metrics)}.", table, *threshold_lines(metrics)])


def before_and_after(metrics: Metrics) -> list[str]:
    """A line for each setting that was also scored before training."""
    lines = []
    for setting, before in metrics.get("untrained", {}).items():
        after = metrics["results"][setting]
        pairs = {"rank1": (before["rank1"], after["rank1"]), "mAP": (before["mAP"], after["mAP"])}
        changes = ", ".join(
            f"{name} {old:.2f} before training and {new:.2f} after" for name, (old, new) in pairs.items()
        )
        lines.append(f"{setting}: {changes}{'. Training made it worse.' * (after['mAP'] < before['mAP'])}")
    return lines
