"""Exports benchmark results as JSON, as CSV for a spreadsheet, or as Markdown for a forum."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.measurement import Measurement
from fitroom.measuring.results import Answers, Comparison, Result
from fitroom.storage.files import write_atomically
from fitroom.tuning import check_words

UNKNOWN = "–"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return round(value, 3) if isinstance(value, float) else value


def measurement_json(measurement: Measurement) -> dict[str, Any]:
    return dict(_rounded(asdict(measurement)))


def result_json(result: Result) -> dict[str, Any]:
    """Return a result as one flat object: the measurement's keys, then what was measured.

    A check also has the keys of its answers and of its comparison.
    """
    values = dict(_rounded(asdict(result)))
    del values["answers"]
    values = dict(values.pop("measurement")) | values
    if result.answers:
        values |= _answers_json(result.answers, values["notes"])
    return values


def _answers_json(answers: Answers, notes: list[str]) -> dict[str, Any]:
    values = asdict(answers)
    comparison = values.pop("comparison") or {}
    all_notes = [*notes, *answers.notes, *comparison.get("notes", ())]
    return dict(_rounded({"ok": answers.ok, **values, **comparison, "notes": all_notes}))


def vram_mib(measurement: Measurement) -> int | None:
    """Return the VRAM that was used on all devices together, or None if none was."""
    return sum(device.used_mib for device in measurement.devices) or None


def machine_text(machine: Machine | None) -> str:
    if machine is None:
        return "another computer"
    cards = (f"{gpu.name} ({units.memory(gpu.vram_mib)})" for gpu in machine.gpus)
    return ", ".join((*cards, machine.cpu.name, f"{units.memory(machine.ram_mib)} of RAM"))


def _figure(value: float | None, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    decimals = 0 if value >= 100 else 1
    return f"{value:,.{decimals}f}{unit}"


def _spread(measurement: Measurement) -> str:
    low_and_high = measurement.decode_tps_range
    return "–".join(map(_figure, low_and_high)) if low_and_high else UNKNOWN


def _memory(mib: int | None) -> str:
    return UNKNOWN if mib is None else units.memory(mib)


# The columns that the terminal, the window and a forum post show for a measurement.
FIGURES: dict[str, Callable[[Measurement], str]] = {
    "Decode tok/s": lambda m: _figure(m.decode_tps or None),
    "Spread": _spread,
    "Prompt tok/s": lambda m: _figure(m.prefill_tps),
    "First token": lambda m: _figure(m.ttft_ms, " ms"),
    "MTP accepted": lambda m: UNKNOWN if m.acceptance is None else f"{m.acceptance:.0%}",
    "Peak VRAM": lambda m: _memory(vram_mib(m)),
    "Peak RAM": lambda m: _memory(m.ram_used_mib),
}
HEADERS = ("Result", *FIGURES, "Predicted")


def table_row(result: Result) -> list[str]:
    """Return a result's cells, in the order of HEADERS."""
    figures = (show(result.measurement) for show in FIGURES.values())
    return [result.label, *figures, _figure(result.predicted.decode_tps)]


def to_json(results: Sequence[Result]) -> str:
    return json.dumps({"results": [result_json(result) for result in results]}, indent=2) + "\n"


def _spreadsheet_text(value: object) -> object:
    """Return a CSV cell. Text that starts like a formula is quoted, or it would be run."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else _rounded(value)


def _tests(result: Result, passed: bool) -> str | None:
    if not result.answers:
        return None
    return " ".join(check.name for check in result.answers.checks if check.passed == passed)


def _comparison(result: Result) -> Comparison:
    return (result.answers and result.answers.comparison) or Comparison("", "")


_CSV: dict[str, Callable[[Result], object]] = {
    "at": lambda r: r.at,
    "study": lambda r: r.study.value,
    "label": lambda r: r.label,
    "model": lambda r: r.name,
    "quant": lambda r: r.quant,
    "depth": lambda r: r.measurement.depth,
    "decode_tps": lambda r: r.measurement.decode_tps,
    "decode_tps_low": lambda r: (r.measurement.decode_tps_range or (None, None))[0],
    "decode_tps_high": lambda r: (r.measurement.decode_tps_range or (None, None))[1],
    "predicted_decode_tps": lambda r: r.predicted.decode_tps,
    "prefill_tps": lambda r: r.measurement.prefill_tps,
    "predicted_prefill_tps": lambda r: r.predicted.prefill_tps,
    "ttft_ms": lambda r: r.measurement.ttft_ms,
    "acceptance": lambda r: r.measurement.acceptance,
    "vram_used_mib": lambda r: vram_mib(r.measurement),
    "ram_used_mib": lambda r: r.measurement.ram_used_mib,
    "engine": lambda r: r.engine,
    "machine": lambda r: machine_text(r.machine),
    "settings": lambda r: r.settings_text,
    "method": lambda r: str(r.method),
    "tests_passed": lambda r: _tests(r, passed=True),
    "tests_failed": lambda r: _tests(r, passed=False),
    "chat_tokens": lambda r: r.answers and r.answers.chat_tokens,
    "size_bytes": lambda r: r.answers and r.answers.size_bytes,
    "against": lambda r: _comparison(r).against,
    "top_token_agreement": lambda r: _comparison(r).top_token_agreement,
    "positions": lambda r: _comparison(r).positions or None,
    "kl_divergence": lambda r: _comparison(r).kl_divergence,
    "word_agreement": lambda r: _comparison(r).word_agreement,
}


def to_csv(results: Sequence[Result]) -> str:
    rows = ([_spreadsheet_text(cell(result)) for cell in _CSV.values()] for result in results)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((_CSV, *rows))
    return text.getvalue()


def _markdown_text(text: str) -> str:
    """Escape text for Markdown, and drop a path's folders, which often hold the user's name."""
    text = re.sub(r"(?<![^\s(])(?:[A-Za-z]:)?[\\/][^,]*[\\/]", "", " ".join(text.split()))
    return re.sub(r"([\\`*\[\]<>|~&]|(?<!\w)_|_(?!\w))", r"\\\1", text)


_CIRCUMSTANCES: dict[str, Callable[[Result], str]] = {
    "Model": lambda r: f"{r.name} {r.quant}".strip(),
    "Machine": lambda r: machine_text(r.machine),
    "Engine": lambda r: r.engine,
    "Settings": lambda r: r.settings_text or UNKNOWN,
    "Method": lambda r: str(r.method),
}


def to_markdown(results: Sequence[Result]) -> str:
    """Return the results as a Markdown table.

    Circumstances that differ become columns, and those that all results share are listed once
    below. Each check follows with a table of its own.
    """
    differing = {name: of for name, of in _CIRCUMSTANCES.items() if len({*map(of, results)}) > 1}
    rows = [[*table_row(r), *(of(r) for of in differing.values())] for r in results]
    alignments = ["---"] + ["---:"] * (len(HEADERS) - 1) + ["---"] * len(differing)
    lines = [[*HEADERS, *differing], alignments]
    for row in rows:
        lines.append([_markdown_text(cell) for cell in row])
    shared = [
        f"- {name}: {_markdown_text(of(results[0]))}\n"
        for name, of in _CIRCUMSTANCES.items()
        if results and name not in differing
    ]
    checks: dict[str, list[Result]] = {}
    for result in results:
        if result.answers:
            checks.setdefault(result.run, []).append(result)
    speeds = f"{_markdown_table(lines)}\n{''.join(shared)}- Measured with Fitroom\n"
    return "\n".join((speeds, *map(_check_markdown, checks.values())))


def _markdown_table(lines: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _check_markdown(results: Sequence[Result]) -> str:
    """Return one check's verdict and table, without the name of the user's file."""
    first = results[0]
    answers = check_words.answers_of(first)
    if answers.comparison and answers.comparison.text:
        comparison = replace(answers.comparison, text="a text of the user's")
        results = [replace(first, answers=replace(answers, comparison=comparison)), *results[1:]]
    headers, *rows = ([*map(_markdown_text, row)] for row in check_words.table(results))
    verdict = _markdown_text(" ".join(check_words.verdict(results)))
    table = _markdown_table([headers, ["---"] * len(headers), *rows])
    remarks = "".join(f"- {_markdown_text(line)}\n" for line in check_words.remarks(results))
    return "\n".join(filter(None, (f"{verdict}\n", table, remarks)))


FORMATS = {"csv": to_csv, "json": to_json, "md": to_markdown}


def format_of(path: Path) -> str:
    """Return the key of FORMATS that a file's suffix names."""
    suffix = path.suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        message = f"Cannot tell the format of {path.name}. End its name in .csv, .json or .md."
        raise FitroomError("unknown_format", message)
    return suffix


def export_results(results: Sequence[Result], path: Path) -> None:
    """Write the results to a file, in the format that its suffix names."""
    form = format_of(path)
    # Without a byte order mark, Excel reads a CSV file in the system's code page.
    encoding = "utf-8-sig" if form == "csv" else "utf-8"
    write_atomically(path, FORMATS[form](results).encode(encoding))
