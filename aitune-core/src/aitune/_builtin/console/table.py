"""A report as the table that a person reads."""

from __future__ import annotations

import io
import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from aitune._base.text import label, printable
from aitune._report.trial import Trial

if TYPE_CHECKING:
    from aitune._report.quality import QualityReport
    from aitune._report.report import GraphReport, ModuleReport, TuningReport

_INPUTS_WIDTH = 100
_STYLES = {"selected": "bold green", "inaccurate": "yellow", "failed": "red", "timed out": "red", "skipped": "dim"}


def _text(value: str, style: str = "") -> Text:
    return Text(printable(value), style)  # never a plain string, which rich would read as markup


def milliseconds(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def _table(graph: GraphReport) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Candidate", overflow="fold")
    table.add_column("Status", no_wrap=True)
    for title in ("Batch", "ms", "Eager ms", "Speed-up", "Error", "Build"):
        table.add_column(title, justify="right", no_wrap=True)
    for trial in graph.trials:
        if trial.status == "skipped":
            continue
        sizes = sorted(trial.latency_ms)
        partial = trial.serves and len(trial.serves) < len(sizes)
        columns = [
            [f"{'*' if partial and size in trial.serves else ''}{size}" for size in sizes],
            [milliseconds(trial.latency_ms[size]) for size in sizes],
            [milliseconds(trial.baseline_ms[size]) for size in sizes if size in trial.baseline_ms],
            [f"{trial.speedup[size]:.2f}x" for size in sizes if size in trial.baseline_ms],
        ]
        table.add_row(
            _text(trial.candidate),
            _text(trial.status, _STYLES.get(trial.status, "")),
            *("\n".join(column) for column in columns),
            "" if trial.error is None else f"{trial.error:.1e}",
            f"{trial.build_seconds:.1f} s",
        )
    return table


def _remarks(trials: list[Trial], brief: bool) -> Iterator[Text]:
    skipped: dict[str, list[str]] = {}
    for trial in trials:
        has_failed = trial.status in ("failed", "timed out")
        if trial.status == "skipped":
            skipped.setdefault(trial.reason, []).append(trial.candidate)
        elif brief:
            if trial.status == "inaccurate":
                yield _text(f"  {trial.candidate}: {trial.reason}")
        elif trial.reason or trial.notes:
            log = [f"Log: {trial.log_file}"] if has_failed and trial.log_file else []
            yield _text(f"  {trial.candidate}: {'; '.join(filter(None, [trial.reason, *trial.notes, *log]))}")
    if brief:
        return
    for reason, names in skipped.items():
        kinds = ", ".join(dict.fromkeys(re.split(r"[( ]", name)[0] for name in names))
        listed = "; ".join(names) if len(names) < 3 else f"{len(names)} candidates of {kinds}"
        yield _text(f"  skipped: {listed}: {reason}", "dim")


def _section(module: ModuleReport, graph: GraphReport, brief: bool) -> Iterator[RenderableType]:
    was_tried = any(trial.status != "skipped" for trial in graph.trials)
    if brief and not was_tried and not graph.planned:
        return
    name = label(module.name, module.class_name)
    if len(module.graphs) > 1 or not brief:
        name += f" {graph.name}"
    yield _text(f"{name} ({textwrap.shorten(graph.inputs, _INPUTS_WIDTH) if brief else graph.inputs})", "bold")
    if was_tried:
        yield _table(graph)
    yield from (_text(f"  would try {candidate}") for candidate in graph.planned)
    yield from _remarks(graph.trials, brief)
    if graph.cached:
        yield _text("  These results are from the cache; clear_cache=True measures again.", "dim")
    if graph.batch_size and graph.latency_ms is not None:
        yield _text(f"  Chosen batch size: {graph.batch_size}, at {milliseconds(graph.latency_ms)} ms a call.")
    if graph.tuned_in_parts:
        yield _text(f"  Its parts are tuned instead: {graph.reason}", "dim")
    elif graph.reason and not brief:
        yield _text(f"  Falls back to eager: {graph.reason}", "yellow")
    yield Text()


def _interval(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else ""


def _quality_section(quality: QualityReport, brief: bool) -> Iterator[RenderableType]:
    if len(quality.trials) > 1:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column("Whole call", overflow="fold")
        table.add_column("Status", no_wrap=True)
        for title in (quality.metric, "95% interval", "Samples", "Speed-up"):
            table.add_column(_text(title), justify="right", no_wrap=True)
        for trial in quality.trials:
            table.add_row(
                _text(trial.candidate),
                _text(trial.status, _STYLES.get(trial.status, "")),
                "" if trial.score is None else f"{trial.score:.4g}",
                _interval(trial.interval),
                str(trial.samples or ""),
                f"{trial.speedup:.2f}x" if trial.speedup else "",
            )
        yield from (table, Text())
    if quality.message and not brief:
        yield _text(quality.message, "yellow")
    if quality.score is not None:
        evidence = f" on {quality.samples} samples (95%: {_interval(quality.interval)})" if quality.interval else ""
        yield _text(f"Quality: {quality.metric} is {quality.score:.4g}{evidence}, for at least {quality.at_least:.4g}.")


def _totals(report: TuningReport) -> str:
    graphs = [graph for _, graph in report.graphs() if not graph.tuned_in_parts]
    line = f"Tuned {sum(bool(graph.selected) for graph in graphs)} of {len(graphs)} graphs in {report.seconds:.1f} s"
    line += f" on {report.host['device_name']}." if report.host else "."
    if report.end_to_end_error is not None:
        line += f" End-to-end error: {report.end_to_end_error:.1e}."
    return line


def _outcome(report: TuningReport) -> str:
    """The last line: what the user's own call gained."""
    if report.needed_budget_s:
        return f"The time budget ran out with nothing tuned. Try time_budget_s={report.needed_budget_s:.0f}."
    if report.speedup is None:
        return ""
    if not any(graph.selected for _, graph in report.graphs()) and not (report.quality and report.quality.is_lossy):
        return "Nothing is tuned, so the whole call runs as fast as before."
    line = f"The whole call is {report.speedup:.2f}x as fast as before, at batch size {report.speedup_batch_size}"
    return f"{line}." if report.speedup_is_reliable else f"{line} (unreliable: tune again on an idle host)."


def renderables(report: TuningReport, brief: bool = False) -> Iterator[RenderableType]:
    """`brief` leaves out what a warning has said already, and the reasons for what was skipped or slower."""
    for module in report.modules:
        if module.reason:
            yield _text(f"{module.name} falls back to eager: {module.reason}", "yellow")
        for graph in module.graphs:
            yield from _section(module, graph, brief)
    yield from (_text(f"{note}.") for note in report.notes)
    if report.quality:
        yield from _quality_section(report.quality, brief)
    if any(graph.busy_host for _, graph in report.graphs()):
        yield _text("Other processes were using the cores, so these timings are rough and were not cached.", "yellow")
    yield _text(f"Tuning failed: {report.failure}" if report.failure else _totals(report))
    if not report.failure and (outcome := _outcome(report)):
        yield _text(outcome, "bold")


def as_text(report: TuningReport, width: int | None = None) -> str:
    """With a `width`, the brief form, wrapped to it."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=width or 160, color_system=None, force_jupyter=False, force_terminal=False)
    for item in renderables(report, brief=bool(width)):
        console.print(item, soft_wrap=isinstance(item, Text) and not width)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
