"""`bench`, `tune` and `profile`, through the real command line."""

import csv
import json
import os
import shlex

import pytest

from fitroom.cli.main import run_command

QUICK = ("--tokens", 8, "--warmup", 2, "--runs", 2, "--prompt-tokens", 32)


@pytest.fixture
def profile(capsys, isolated):
    """In this process, because there are many calls and none starts an engine."""

    def run(*arguments, status=0):
        assert run_command(["profile", *map(str, arguments), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_bench_prints_a_measurement_and_exports_its_history(fitroom, llama_server, tiny, tmp_path):
    flags = ("--engine", llama_server, "--ctx", 1024, "--json", "--", "-t", 1)
    measured = fitroom("bench", tiny, *QUICK, "--depths", "0,256", *flags).json
    assert min(measured[key] for key in ("decode_tps", "prefill_tps", "ttft_ms")) > 0
    assert measured["devices"] == [] and [r["depth"] for r in measured["results"]] == [0, 256]
    shown = fitroom("bench", "--history", "--format", "md", "--export", tmp_path / "all.csv")
    assert "| Depth 256 |" in shown.stdout
    with (tmp_path / "all.csv").open(encoding="utf-8-sig") as file:
        assert [row["depth"] for row in csv.DictReader(file)] == ["0", "256"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["bench"],
        ["bench", "starter", "--sweep", "--quants"],
        ["bench", "starter", "--depths", "0,auto"],
        ["tune", "starter", "--minutes", "0"],
        ["tune", "starter", "--minutes", "nan"],
    ],
)
def test_wrong_usage(arguments, isolated):
    assert run_command(arguments) == 2


def test_tune_saves_a_profile_only_with_a_gain_and_plan_then_uses_it(fitroom, llama_server, tiny):
    flags = ("--engine", llama_server, "--ctx", 1024, "--json", "--", "-t", 1)
    tuned = fitroom("tune", tiny, "--minutes", 0.12, *flags).json
    assert tuned["before"]["decode_tps"] > 0 and tuned["after"]["decode_tps"] > 0
    assert tuned["trials"][0]["label"] == "Current settings" and tuned["plan"]["context"] == 1024
    profiles = fitroom("profile", "--json").json["profiles"]
    saved = [(each["name"], each["default"], each["stale"]) for each in profiles]
    assert saved == [("Tuned for chat", True, False)] * tuned["changed"]
    if saved:
        assert fitroom("plan", tiny, "--json").json["argv"] == tuned["plan"]["argv"]


def test_a_profile_s_life(profile, tiny):
    assert profile() == {"profiles": []}
    profile("create", tiny, "Long", "--ctx", 8192, "--set", "ubatch=256", "--default")
    changed = profile("set", tiny, "long", "ubatch=auto", "KV=Q8_0")["profile"]
    assert changed["settings"] == {"context": 8192, "kv": "q8_0"}
    assert (
        "Did you mean context"
        in profile("set", tiny, "long", "contex=1", status=2)["error"]["message"]
    )
    profile("duplicate", tiny, "Long", "Copy")
    assert profile("rename", tiny, "Copy", "LONG", status=1)["error"]["code"] == "profile_exists"
    profile("rename", tiny, "Copy", "Short")
    profile("default", tiny, "Short")
    assert [(p["name"], p["default"]) for p in profile("list", tiny)["profiles"]] == [
        ("Long", False),
        ("Short", True),
    ]
    assert profile("show", tiny, "Short")["plan"]["context"] == 8192
    exported = profile("command", tiny, "--shell", "sh")
    assert shlex.split(exported["command"].replace("\\\n", "")) == exported["argv"]
    assert "8192" in exported["argv"]
    profile("default", tiny, "automatic")
    assert "8192" not in profile("command", tiny)["argv"]
    profile("delete", tiny, "Short")
    assert [p["name"] for p in profile()["profiles"]] == ["Long"]


def test_paste_export_and_import(profile, tiny, tmp_path):
    pasted = profile("paste", tiny, "Blog", "llama-server -m x.gguf --mtp 6 --no-mmap --temp 0.2")
    settings = {"mtp": 6, "load_mode": "none", "raw_flags": ["--temp", "0.2"]}
    assert pasted["profile"]["settings"] == settings
    path = tmp_path / "blog.toml"
    profile("export", tiny, "Blog", path)
    profile("delete", tiny, "Blog")
    text = path.read_text(encoding="utf-8")
    path.write_text(text.replace("mtp = 6", "mtp = 600"), encoding="utf-8")
    assert "line 7, mtp" in profile("import", path, "--yes", status=1)["error"]["message"]
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))  # as PowerShell's > writes it
    assert "--temp 0.2" in profile("import", path, status=1)["error"]["message"]
    assert profile() == {"profiles": []}
    assert profile("import", path, "--yes")["profile"]["settings"] == settings


def test_a_new_engine_makes_a_profile_stale(profile, llama_server, b9222, tiny, capsys):
    for arguments in (("add", b9222, "--name", "old"), ("add", llama_server, "--name", "new")):
        assert run_command(["engine", *map(os.fspath, arguments)]) == 0
    capsys.readouterr()
    profile("create", tiny, "Mine", "--mtp", 2)
    run_command(["engine", "use", "new"])
    capsys.readouterr()
    (reason,) = profile()["profiles"][0]["stale_reasons"]
    assert reason.startswith("the engine changed from old (b9222) to new")


def test_the_profile_of_a_deleted_file_can_be_deleted(profile, tiny, tmp_path):
    (copy := tmp_path / "copy.gguf").write_bytes(tiny.read_bytes())
    profile("create", copy, "Mine")
    copy.unlink()
    profile("delete", copy, "Mine")
    assert profile() == {"profiles": []}
