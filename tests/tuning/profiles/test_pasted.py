"""A pasted text is saved as a profile, and judged by the command that the profile launches."""

import json
import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fitroom.core.engine import Capabilities
from fitroom.core.errors import FitroomError
from fitroom.core.options import chosen
from fitroom.core.task import Task
from fitroom.engines.flags import group_flags
from fitroom.engines.llama_cpp.raw_flags import read_flags
from fitroom.launch.request import Request
from fitroom.launch.resolve import command_of, plan_launch, resolve
from fitroom.tuning.profiles import book as profile_book
from fitroom.tuning.profiles import exchange as profile_exchange
from fitroom.tuning.profiles.pasted import read_command

FLAGS = "-c 8192 {0}-ub 256 {0}--mtp 2 --temp 0.25"
LINE = FLAGS.format("")
REST = "-ub 256 --mtp 2 --temp 0.25"
WANTED = {"--ctx-size": "8192", "--ubatch-size": "256", "--spec-draft-n-max": "2", "--temp": "0.25"}
FORMS = {
    "bash": "$ ./llama-server -m model.gguf \\\n  " + FLAGS.format("\\\n  "),
    "PowerShell": 'PS C:\\> & ".\\llama cpp\\llama-server.exe" -m "C:\\My models\\q.gguf" `\r\n'
    + FLAGS.format("`\r\n"),
    "cmd": "C:\\llama>llama-server.exe -m C:\\models\\q.gguf ^\n" + FLAGS.format("^\nMore? "),
    "root's prompt": f"# llama-server {LINE}",
    "second prompt": "me@box:~$ llama-server \\\n> " + FLAGS.format("\\\n> "),
    "fence": "```bash\n# Don't forget\ncd llama.cpp && CUDA_VISIBLE_DEVICES=0 llama-server \\ \n"
    + FLAGS.format("\\  # why not\n")
    + " 2>&1 | tee log\n```",
    "flags alone": FLAGS.format("\n"),
    "wrapped": f"llama-server -c\n8192 {REST}",
    "lost line breaks": "llama-server \\ " + FLAGS.format("\\ "),
    "comment lines": "llama-server \\\n" + FLAGS.format("\\\n  # it's -c 1 \\\n\n  # more\n  "),
    "comments in backticks": "llama-server " + FLAGS.format("`# it's -c 1` \\\n "),
    "cmd's comments": "llama-server " + FLAGS.format("^\nREM -c 1\n:: it's -c 2\n"),
    "PowerShell's comments": "llama-server " + FLAGS.format("<# -c 1 #> `\n"),
    **{f"{mark} without a space": f"llama-server -c 8192{mark}\n  {REST}" for mark in "^`\\"},
    "variable": f'CTX=8192\nllama-server -c "$CTX" {REST}',
    "variables in a row": f"A=81; B=${{A}}92; llama-server --ctx-size=${{B}} {REST}",
    "default": f"llama-server -c ${{CTX:-8192}} {REST}",
    "cmd's variable": f'@echo off\nset "Ctx=8192"\nllama-server -c %CTX% {REST}',
    "PowerShell's variables": f'$env:A = "8192"\n$b=$env:A\n.\\llama-server -c $b {REST}',
    "flags in a variable": f'BIN=./llama-server\nARGS="{LINE}"\n$BIN $ARGS',
    "flags in cmd's variable": f"set ARGS={LINE}\nllama-server %ARGS%",
    "array": f'args=(\n  -c 8192 # why\n  {REST}\n)\nllama-server "${{args[@]}}"',
    "PowerShell's array": f'$a = @(\n"-c", "8192",\n"-ub", 256\n)\nllama-server @a {REST[8:]}',
    "export": f"export LLAMA_ARG_CTX_SIZE=8192 LLAMA_ARG_UBATCH=256\nllama-server {REST[8:]}",
    "set": f"set LLAMA_ARG_CTX_SIZE=8192\nllama-server.exe {REST}",
    "$env": f"$env:LLAMA_ARG_CTX_SIZE=8192;.\\llama-server.exe {REST}",
    "prefix": f"LLAMA_ARG_CTX_SIZE=8192 LLAMA_ARG_UBATCH=64 llama-server {REST}",
    "docker": "docker run --gpus all --name llama-server -p 8080:8080 -e LLAMA_ARG_CTX_SIZE=8192 "
    f"--env=LLAMA_ARG_UBATCH=256 -t ghcr.io/ggml-org/llama.cpp:server {REST[8:]}",
    "docker's own image": f"docker run -e LLAMA_ARG_CTX_SIZE=8192 mine:1 -m /m.gguf {REST}",
    "compose": f"""services:
  web:
    command: serve -c 1
  llm:
    image: ghcr.io/ggml-org/llama.cpp:server
    environment:
      LLAMA_ARG_CTX_SIZE: 8192
    command: >
      {REST}""",
    "compose's lists": "Mine:\n```yaml\nenvironment:\n- LLAMA_ARG_CTX_SIZE=8192\n"
    f"command: {json.dumps(REST.split())}\n```\nIt's fast.",
    "systemd": f"[Service]\nEnvironment=LLAMA_ARG_CTX_SIZE=8192\nExecStart=llama-server {REST}",
    "bash -c": f"bash -c 'llama-server {LINE}'",
    "dashes": "llama serve -hf “owner/repo:Q4” –c\u00a08192 —ub 256 —mtp 2 ‑‑temp=0.25",
    "dashes in a flag": f"llama-server –ctx–size 8192 {REST}",
    "background": f"nohup llama-server {LINE} &> log.txt &",
    "redirections": f"llama-server {LINE}>log 2>errors </dev/null & disown",
    "prose": f"Here's mine:\n\nllama-server {LINE} and I get 40 t/s, but it's slow with -c 512",
    "prose on one line": f"Here's mine: llama-server {LINE}. It's on a 27\" screen",
    "prose with quotes": f'He said "try it:\nllama-server {LINE}\nand \'twas "fine"',
    "prose after a switch": f"llama-server {LINE} --repack and I get 40 t/s",
    "inline code": f"I run `llama-server {LINE}` and don't use `-c 512`.",
    "two commands": f"llama-server --version\nllama-server {LINE}",
    "presets": "version = 1\n[*]\nc = 8192\ntemp = 1\n; mine\n[big]\nub = 64\n"
    "[NAME]\nmodel = C:\\q.gguf\nLLAMA_ARG_UBATCH = 256 ; why\nspec-type = draft-mtp\n"
    "spec-draft-n-max = 2\ntemp = 0.25\nswa-full = false",
    "llama-swap": f"""macros:
  ctx: 8192
  latest-llama: >
    /bin/llama-server --port ${{PORT}}
    -c ${{ctx}}
models:
  other:
    cmd: llama-server -c 512
  "NAME":
    ttl: 60
    cmd: |
      ${{latest-llama}}
      # it's fast
      {REST}""",
    "llama-swap's entry alone": f'  "q":\n    cmd: |\n      ${{server}}\n      {LINE}',
}


@pytest.fixture
def paste(client, llama_server, tiny, monkeypatch):
    """Gives the flags of the launch, and the profile."""
    monkeypatch.setenv("PATH", str(llama_server.parent), prepend=os.pathsep)

    def run(text):
        target = profile_book.open_target(client, str(tiny), Task())
        profile = profile_exchange.paste(target, text.replace("NAME", target.model.name), Task())
        request = Request(str(tiny), profile=profile.name)
        argv = command_of(plan_launch(resolve(target.snapshot, request, Task())))
        return {flag.name: " ".join(flag.values) for flag in group_flags(argv[1:])}, profile

    return run


def test_every_form_gives_the_same_command(paste):
    plain, _ = paste(f"llama-server {LINE}")
    assert WANTED.items() <= plain.items()
    adrift = {"--cache-ram": ""}  # it follows the free RAM
    outcomes = {name: paste(text) for name, text in FORMS.items()}
    assert not {
        name: profile.note
        for name, (flags, profile) in outcomes.items()
        if flags | adrift != plain | adrift
    }


@pytest.mark.parametrize(
    "value",
    [
        """'{"a":"b c","d":false}'""",
        '"{""a"":""b c"",""d"":false}"',
        r'"{\"a\": \"b c\" , \"d\": false}"',
        r"""'{\"a\":\"b c\",\"d\":false}'""",
        """'{""a"":""b c"",""d"":false}'""",
        '"{`"a`":`"b c`",`"d`":false}"',
        '{"a": "b c", "d": false}',
    ],
)
def test_json_arrives_as_json_from_every_shell(paste, value):
    flags, _ = paste(f"llama-server --chat-template-kwargs {value} -c 8192")
    assert json.loads(flags["--chat-template-kwargs"]) == {"a": "b c", "d": False}
    assert flags["--ctx-size"] == "8192"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("-t $(nproc --all)", "-t was left out: the text does not say what $(nproc"),
        ("-t `nproc` -b $B -np %N% -ub $env:U --seed ${S} --top-k <k>", "%N%"),
        ('$EXTRA "$@"', "$EXTRA"),
        ("-ub many", "-ub was left out: use auto"),
        ("-np 999 --temp warm --top-k", "“warm” is not a number"),
        ("-ctk turbo3", "“turbo3”"),
        ("--chat-template-kwargs {a:1}", "not valid JSON"),
        ("--chat-template-file /no/such.jinja --lora C:\\a.gguf --log-file /no/log", "such.jinja"),
        ("-md /no/draft.gguf --draft-max 16 -ngld 99 --draft-p-min 0.5", "draft model draft.gguf"),
        ("-md $DRAFT --draft-max 16", "draft model $DRAFT"),
        ("-dev CUDA7 -ot ffn=CUDA7", "sees no device CUDA7"),
        ("-hfd owner/small --draft-max 16", "draft model small"),
        ("--turbo 11", "--turbo was left out: your engine has no such flag"),
        ("--moe-cpu-offload --api openai --fit on --list-devices", "--moe-cpu-offload"),
        ("--tools all -ag --webui-mcp-proxy --mcp_servers_json {}", "-ag was left out: it gives"),
        ("--path / --media-path . --log-file notes.txt -lcd a", "--path was left out: it gives"),
        ("--rpc 127.0.0.1:1 --cors-origins '*'", "--rpc was left out: it gives"),
        ("\nLLAMA_ARG_TOOLS=all\nLLAMA_ARG_NO_AGENT=0", "--agent was left out: it gives"),
        ("-md . --chat-template-file .", "is not on this computer"),
        ("&> log.txt &", "log.txt"),
        ("and I get 40 t/s", "and I get 40 t/s"),
        ("\nexport GGML_CUDA_NO_PINNED=1 LLAMA_ARG_TURBO=1", "LLAMA_ARG_TURBO"),
        ("\nllama-server -ub 64", "There are 2 commands, and number 1 was read"),
    ],
)
def test_what_cannot_be_used_is_left_out_and_named(paste, text, named):
    flags, profile = paste(f"llama-server -c 8192 {text}")
    assert chosen(profile.options) == {"context": 8192}
    assert flags["--ctx-size"] == "8192"
    assert named in profile.note


def test_old_flags_and_files_that_are_here_are_kept(paste, tmp_path, monkeypatch):
    (tmp_path / "my.jinja").touch()
    monkeypatch.chdir(tmp_path)
    flags, profile = paste(
        "LLAMA_ARG_KV_OFFLOAD=0 LLAMA_ARG_UI=false LLAMA_ARG_NO_MMAP=1 llama-server -fa "
        "--spec-type ngram-mod --draft-min 12 --draft-max 96 --chat-template-file my.jinja "
        "--mmproj /no/mm.gguf"
    )
    assert {
        "--no-kv-offload": "",
        "--no-ui": "",
        "--load-mode": "none",
        "--flash-attn": "on",
        "--spec-type": "ngram-mod",
        "--spec-ngram-mod-n-min": "12",
        "--spec-ngram-mod-n-max": "96",
        "--chat-template-file": str(tmp_path / "my.jinja"),
    }.items() <= flags.items()
    assert profile.options.vision
    assert "--draft-max 96 became" in profile.note


@pytest.mark.parametrize("form", ["presets", "llama-swap", "compose"])
def test_a_note_says_which_entry_was_read(form):
    notes = read_command(FORMS[form], Capabilities(), "name").notes
    assert [note for note in notes if note.startswith("There are 2 entries, and “")]


@pytest.mark.parametrize(
    "text",
    [
        "llama-server -c 1 --api-key hunter --hf-token=hunter -hft hunter --apikey hunter",
        "llama-server -c 1 --api-key my hunter --api-key -hunter",
        "llama-server -c 1 --api-key 'hunter",
        "llama-server -c 1 --api-key\nhunter",
        "KEY=hunter\nllama-server -c $KEY --tags $KEY --seed ${TOKEN:-hunter} $(echo hunter)",
        "docker run -e HF_TOKEN=hunter -e LLAMA_API_KEY=hunter llama.cpp:server -c 1",
        "llama-server -c 1 and my key is hunter\ncurl -H 'Authorization: Bearer hunter' x",
        "llama-server -c 1 -mu https://me:hunter@x/m.gguf -md https://x/d.gguf?t=hunter",
        """llama-server -c 1 --mcp-servers-json '{"env": {"TOKEN": "hunter"}}'""",
        "[a]\nc = 1\napi-key = hunter\npassword = hunter",
        "apiKeys: [hunter]\ncmd: llama-server -c 1 --api-key hunter\nenv: [HF_TOKEN=hunter]",
        "cmd: llama-server\n  key: [hunter",
    ],
)
def test_no_secret_is_kept_or_quoted(text):
    try:
        outcome = repr(read_command(text, Capabilities()))
    except FitroomError as error:
        outcome = error.message
    assert "hunter" not in outcome


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ollama run qwen --verbose", "no llama-server command"),
        ("", "no llama-server command"),
        ("llama-server -m 'model.gguf", "never closed"),
        ("llama-server " + "-c 1 " * 5000, "at most 20,000"),
        ("A=12\n" + "A=$A$A\n" * 40 + "llama-server -c $A", "more than 200,000"),
        ("a:\n  cmd: x\n b: y", "cannot be read at line 3"),
        ("cmd: " + "[" * 5000, "cannot be read"),
    ],
    ids=["other program", "empty", "open quote", "long", "doubling", "indents", "deep"],
)
def test_other_text_is_refused(text, cause):
    with pytest.raises(FitroomError, match=cause):
        read_command(text, Capabilities())


PIECES = (
    *[
        "-c",
        "-ot",
        "-md",
        "--temp",
        "--lora",
        "--jinja",
        "llama-server",
        "cmd:",
        "[a]",
        "c=",
        "A=",
        "$A",
        "set",
        "1",
        "a",
    ],
    " ",
)


@given(st.lists(st.sampled_from([*PIECES, *" '\"\\`^\n#&|=%$(){}<>;–"]), max_size=30))
def test_no_text_breaks_the_reader_or_gives_flags_that_a_launch_refuses(pieces):
    for text in ("".join(pieces), "llama-server " + " ".join(pieces)):
        options = None
        with suppress(FitroomError):
            options = read_command(text, Capabilities()).options
        assert options is None or read_flags(options) == (options, ())
        assert "\\x00" not in repr(options)
