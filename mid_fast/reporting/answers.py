"""A search's answers, in the words that the terminal, the sheet and the page all use."""

from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any

from mid_fast.evaluation.calibration import TooLittleData, kept_by_cosine, pair_name
from mid_fast.gallery.entries import Entry, Match, Time
from mid_fast.gallery.filters import EVERYTHING, Filter
from mid_fast.gallery.gallery import Gallery, Query

CAUTION = "A match is a lead for a person to check. A search cannot show that someone is absent."


@dataclass(frozen=True)
class Bar:
    """What the user asked of a match: a least cosine, a rate of false alarms, or neither; and where to look."""

    min_score: float | None = None
    false_alarms: float | None = None
    where: Filter = EVERYTHING


@dataclass(frozen=True)
class Ranking:
    """One query's nearest entries of one modality."""

    modality: str
    nearest: list[Match]
    passed: list[bool | None]  # None where there is no threshold
    threshold: dict[str, Any] | None
    note: str  # on the threshold


@dataclass(frozen=True)
class Answer:
    """One query, and its ranking of each modality."""

    name: str
    modality: str
    source: Entry | None  # of the query's pictures
    rankings: list[Ranking]
    scope: str  # a sentence on the cameras and times that were searched, if they were not all


def answer(gallery: Gallery, query: Query, matches: list[Match], bar: Bar) -> Answer:
    """Judges a query's matches against the `bar`."""
    groups = groupby(matches, lambda match: match.modality)
    rankings = [_ranking(gallery, query.modality, modality, list(group), bar) for modality, group in groups]
    return Answer(
        query.entry.id if query.entry else "", query.modality, query.entry, rankings, _scope(bar.where, rankings)
    )


def _scope(where: Filter, rankings: list[Ranking]) -> str:
    if where == EVERYTHING:
        return "" if rankings else "The gallery has no other entry."
    limits = [f"from {' or '.join(sorted(printable(str(name)) for name in where.cameras))}"] if where.cameras else []
    limits += [f"{word} {_clock(time)}" for word, time in (("after", where.after), ("before", where.before)) if time]
    return f"Only entries {', '.join(limits)} were searched{'' if rankings else ', and there are none'}."


def _share(keeps: float | None) -> str:
    return "an unknown share" if keeps is None else f"about {keeps:.0%}"


def _ranking(gallery: Gallery, query: str, modality: str, nearest: list[Match], bar: Bar) -> Ranking:
    passed = [match.above_threshold for match in nearest]
    if bar.min_score is not None:
        keeps = kept_by_cosine(gallery.encoder.calibration, pair_name(query, modality), bar.min_score)
        threshold: dict[str, Any] = {"min_score": bar.min_score, "keeps": keeps}
        passed = [match.score >= bar.min_score for match in nearest]
        note = f"A score of {bar.min_score:g} keeps {_share(keeps)} of true matches."
    elif bar.false_alarms is not None:
        try:
            standing, keeps = gallery.threshold(query, modality, bar.false_alarms, bar.where)
        except TooLittleData as reason:
            unknown = {"false_alarms": bar.false_alarms, "standing": None, "keeps": None, "reason": str(reason)}
            return Ranking(modality, nearest, passed, unknown, f"There is too little data for a threshold: {reason}.")
        threshold = {"false_alarms": bar.false_alarms, "standing": standing, "keeps": keeps}
        note = f"The threshold for {100 * bar.false_alarms:g}% false alarms keeps {_share(keeps)} of true matches."
    else:
        return Ranking(modality, nearest, passed, None, "")
    if not any(passed):
        note += " None of these is above it. They are the nearest, and the person may be among them."
    return Ranking(modality, nearest, passed, threshold, note)


def printable(text: str) -> str:
    """Escaped if it has a character that could move a terminal's cursor."""
    return text if text.isprintable() else ascii(text)


def short_name(entry: Entry) -> str:
    """The end of the id, which tells entries apart."""
    return "/".join(entry.id.split("/")[-1 if entry.kind == "footage" else -2 :])


def _clock(time: Time) -> str:
    if isinstance(time, datetime):
        return time.isoformat(" ", "seconds")
    minutes, seconds = divmod(round(time or 0, 1), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:04.1f}"


def when(entry: Entry) -> str:
    """A date and time or, with no start given, the time into the video."""
    if entry.start is None:
        return ""
    start, end = _clock(entry.start), _clock(entry.end)
    if entry.end is None:  # a folder of frames has no times
        return f"{start} or later"
    if isinstance(entry.start, datetime) and (start[:10], start[19:]) == (end[:10], end[19:]):  # day and UTC offset
        return start if start == end else f"{start} to {end[11:19]}"
    return start if start == end else f"{start} to {end}"


def whereabouts(entry: Entry | None) -> tuple[str, ...]:
    """Its camera and time, as far as they are known."""
    return tuple(map(printable, filter(None, (entry.camera, when(entry))))) if entry else ()


def remarks(match: Match, passed: bool | None) -> list[str]:
    """What must be said beside a match."""
    return ["below the threshold"] * (passed is False) + [f"file {match.file_state}"] * bool(match.file_state)


def entry_json(entry: Entry) -> dict[str, Any]:
    """An entry, as `--json` prints it."""
    times = {name: t.isoformat() if isinstance(t := getattr(entry, name), datetime) else t for name in ("start", "end")}
    return {"id": entry.id, "path": entry.path, "modality": entry.modality, "camera": entry.camera, **times}


def answer_json(answer: Answer) -> dict[str, Any]:
    """One of the `results` of `--json`."""
    matches: list[dict[str, Any]] = []
    below: list[dict[str, Any]] = []
    for ranking in answer.rankings:
        for rank, (match, passed) in enumerate(zip(ranking.nearest, ranking.passed, strict=True), 1):
            row = {"rank": rank, **entry_json(match), "score": match.score, "standing": match.standing}
            (below if passed is False else matches).append(row | {"above_threshold": passed, "file": match.file_state})
    thresholds = {ranking.modality: ranking.threshold for ranking in answer.rankings if ranking.threshold}
    return {
        "query": answer.name,
        "modality": answer.modality,
        **{key: answer.source and entry_json(answer.source)[key] for key in ("camera", "start", "end")},
        "matches": matches,
        "below_threshold": below,
        "thresholds": thresholds,
    }


def answer_text(answer: Answer) -> str:
    """An answer, as the terminal shows it."""
    lines = ["  ".join([f"{printable(answer.name)} ({answer.modality})", *whereabouts(answer.source)])]
    lines += [f"  {answer.scope}"] * bool(answer.scope)
    for ranking in answer.rankings:
        lines.append(f"  Among the {ranking.modality} entries. {ranking.note}".rstrip())
        for rank, (match, passed) in enumerate(zip(ranking.nearest, ranking.passed, strict=True), 1):
            words = printable(match.id), *whereabouts(match), *(f"({remark})" for remark in remarks(match, passed))
            lines.append(f"{rank:5}  {match.score:7.4f}  {'  '.join(words)}")
    return "\n".join(lines)
