import csv
import json
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from fitroom.core.errors import FitroomError
from fitroom.core.machine import Cpu, Gpu, Machine
from fitroom.core.measurement import DeviceHeld, Measurement
from fitroom.measuring.results import (
    Prediction,
    Result,
    Study,
    delete_run,
    save_result,
    stored_results,
)
from fitroom.measuring.timing import Method
from fitroom.tuning.exports import export_results, to_json, to_markdown

RESULT = Result(
    "run",
    Study.QUANTS,
    "Q4_K_M",
    "2026-01-02T03:04:05+00:00",
    "owner/repo:Q4_K_M",
    "Qwen 张",
    "Q4_K_M",
    "/home/alice smith/llama/llama-server (b11669)",
    Machine(Cpu("Ryzen 5", 6), 49152, 40000, gpus=(Gpu("RTX 3060", "cuda", 12288, 11000),)),
    {"context": 32768, "mtp": 2},
    Method(),
    Measurement(44.84, 410.0, 230.0, (DeviceHeld("CUDA0", 11169),), 11500, (41.0, 47.0), 0.79),
    Prediction(45.0, (35.0, 56.0), 400.0),
)
UNKNOWNS = replace(RESULT, label="Q2", machine=None, measurement=Measurement(9.0, None, None))


def test_csv_opens_in_a_spreadsheet_and_runs_no_formula(tmp_path):
    export_results([replace(RESULT, label="=cmd|'/c calc'!A1"), UNKNOWNS], tmp_path / "out.CSV")
    assert (tmp_path / "out.CSV").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "out.CSV").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert first["label"].startswith("'=")
    assert (first["model"], first["decode_tps"], first["vram_used_mib"]) == (
        "Qwen 张",
        "44.84",
        "11169",
    )
    assert first["settings"] == "context 32K, mtp 2"
    assert (second["prefill_tps"], second["machine"]) == ("", "another computer")


def test_json_has_a_measurement_s_keys_and_null_for_the_unknown():
    first, second = json.loads(to_json([RESULT, UNKNOWNS]))["results"]
    assert first["devices"] == [{"id": "CUDA0", "used_mib": 11169}]
    assert first["machine"]["gpus"][0]["name"] == "RTX 3060"
    assert (first["predicted"]["decode_tps"], second["ttft_ms"]) == (45.0, None)


def test_markdown_is_a_table_of_plain_text_without_the_user_s_folders():
    text = to_markdown([replace(RESULT, label="a|b <img src=x> *c*\n[d](e)"), UNKNOWNS])
    html = MarkdownIt().enable("table").render(text)
    assert html.count("<tr>") == 3
    assert "a|b &lt;img src=x&gt; *c* [d](e)" in html
    assert "<th>Machine</th>" in html and "<li>Engine: llama-server (b11669)</li>" in html
    assert "alice" not in text


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(FitroomError, match=r"\.csv, \.json or \.md"):
        export_results([RESULT], tmp_path / "out.xlsx")


def test_a_model_s_results_come_with_those_that_it_was_compared_to(workspace):
    database = workspace.database
    kept = [save_result(database, r) for r in (RESULT, replace(UNKNOWNS, model="other"))]
    apart = save_result(database, replace(RESULT, run="apart", model="third"))
    assert stored_results(database, RESULT.model) == kept
    delete_run(database, "run")
    assert stored_results(database) == [apart]
