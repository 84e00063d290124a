"""A folder attachment, with real git as the judge of what is ignored."""

import base64
import json
import os
import random
import re
import subprocess

import pytest

from fitroom.chat import git_ignore
from fitroom.chat.code_folder import folder_attachment
from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from tests.rig.chat_server import says

pytestmark = pytest.mark.usefixtures("no_outer_repository")
BODY = base64.b64encode(bytes(range(200))).decode()
FOLDERS = ("", "src/", "src/bin/", "src/a/", "src/a/b/", "bin/", "a/")
FILES = ("a.txt", "z.txt", "B.TXT", "7.log", "é.c", "x y", "#c", "!n", "{a,z}.txt", "[q", "-")
LINES = (
    *("*", "**", "*.txt", "?.txt", "?.c", "??.c", "a", "b", "bin", "src", "a.txt", "7.*", "*.*"),
    *("bin\\", "[z-a].txt", "[a-z].txt", "[!a].txt", "[^z]*", "[[:digit:]].log", "[[:nope:]]*"),
    *("[q", "\\[q", "[]-]", "[a-]", "[\\a]*", "[]", "{a,z}.txt", "#c", "\\#c", "\\!n", "x\\ y"),
    *("a.txt  ", "a.txt\\ ", " a.txt", "a.txt\t", "a**t", "***", "é.c", "b.txt", "", "src[!x]a"),
)


def pem(kind):
    return f"-----BEGIN {kind}-----\n{BODY}\n-----END {kind}-----\n"


@pytest.fixture
def no_outer_repository(monkeypatch):
    """A git hook that runs the tests sets variables that name its own repository."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)


def git(folder, *arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout.decode()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def attach(folder):
    """Return the names of the files that were taken, and the notice about the others."""
    told = []
    file = folder_attachment(folder, Task(tell=told.append))
    return set(re.findall(r"(?m)^==> (.*) <==$", file.data.decode())), "\n".join(told)


def not_ignored(folder, rules):
    for path in folder.iterdir():
        if path.name != ".git" and not rules.ignores(path, path.is_dir()):
            yield from not_ignored(path, rules.inside(path)) if path.is_dir() else [path]


def random_rules(chance):
    lines = []
    for _ in range(chance.randrange(5)):
        start = chance.choice(("", "", "!")) + chance.choice(("", "", "", "/", "**/", "src/", "*/"))
        end = chance.choice(("", "", "", "", "/", "/**", "/*", "/**/a.txt", "/**/"))
        lines.append(start + chance.choice(LINES) + end)
    return chance.choice(("", "\ufeff")) + chance.choice(("\n", "\r\n")).join(lines)


def test_random_rules_ignore_what_git_ignores(tmp_path):
    repo = write(tmp_path / "repo", {folder + name: "x" for folder in FOLDERS for name in FILES})
    git(repo, "init")
    git(repo, "add", "src/a/z.txt")
    places = ("repo/.gitignore", "repo/src/.gitignore", "repo/src/a/.gitignore")
    places += ("repo/.git/info/exclude", "user/.config/git/ignore")
    for seed in range(40):
        chance = random.Random(seed)
        rules = {place: random_rules(chance) for place in places}
        write(tmp_path, rules)
        folder = (repo / chance.choice(("", "src", "src/a"))).resolve()
        listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        expected = {folder / name for name in listed.split("\0") if name}
        assert set(not_ignored(folder, git_ignore.GitIgnore.of(folder))) == expected, rules


@pytest.mark.parametrize("has_git", [True, False])
def test_every_source_of_rules_reaches_a_folder_in_a_worktree(tmp_path, monkeypatch, has_git):
    repo = write(tmp_path / "repo", {".gitignore": "bin\\\n[z-a].txt\nsecrets.yaml\n"})
    git(repo, "init")
    git(repo, "add", ".")
    git(repo, "commit", "-m", "Start")
    git(repo, "worktree", "add", "../tree")
    git(repo, "config", "core.ignoreCase", "true")
    write(repo, {".git/info/exclude": "notes.md"})
    write(tmp_path / "user", {".gitconfig": '[core]\n excludesFile = "~/mine"', "mine": "*.bak"})
    names = ("main.c", "a.txt", "Secrets.YAML", "notes.md", "old.bak")
    folder = write(tmp_path / "tree" / "src", dict.fromkeys(names, "x"))
    expected = set(git(folder, "ls-files", "--others", "--exclude-standard").split())
    if not has_git:
        monkeypatch.setenv("PATH", "")
    taken, notice = attach(folder)
    assert taken == expected == {"main.c", "a.txt"}
    assert notice == "Left out of src: 3 items.\nIgnored by git: Secrets.YAML, notes.md, old.bak"


@pytest.mark.parametrize("first", [b"", b"*.log\r\n"])
def test_rules_that_powershell_wrote_or_added_are_obeyed(tmp_path, first):
    rules = first + "secrets.yaml\r\n".encode("utf-16-le" if first else "utf-16")
    folder = write(tmp_path / "app", {".gitignore": rules, "secrets.yaml": "x", "a.c": "x"})
    assert attach(folder)[0] == {"a.c"}


def test_a_private_key_is_known_by_its_content_and_source_is_kept(tmp_path):
    keys = {
        "deploy_key": pem("OPENSSH PRIVATE KEY"),
        "server.PEM": pem("CERTIFICATE") + pem("RSA PRIVATE KEY"),
        "service-account.json": json.dumps({"private_key": pem("PRIVATE KEY")}),
        "wide.txt": pem("EC PRIVATE KEY").encode("utf-16"),
        "old": pem("RSA PRIVATE KEY").replace("-\n", "-\nProc-Type: 4,ENCRYPTED\n\n", 1),
        "me.asc": pem("PGP PRIVATE KEY BLOCK").replace("-\n", "-\nVersion: GnuPG (Linux)\n\n", 1),
        "putty": f"PuTTY-User-Key-File-3: ssh-rsa\nPublic-Lines: 1\n{BODY}\nPrivate-Lines: 1\n",
        "kubeconfig": b"client-key-data: " + base64.b64encode(pem("EC PRIVATE KEY").encode()),
        "values.yaml": base64.encodebytes(json.dumps({"key": pem("PRIVATE KEY")}).encode()),
        "jwt.properties": f"signing=MIIEvQIBADANBgkqhkiG9w0BAQEF{BODY}",
        "jwk.json": json.dumps({"kty": "EC", "d": "a" * 43}),
        "age.txt": "AGE-SECRET-KEY-1" + "Q" * 58,
        "wg0.conf": f"PrivateKey = {BODY[:43]}=",
    }
    source = {
        "spin-lock.c": "int lock;",
        "math.min.c": "int min;",
        "id_rsa_parser.py": 'HEADER = "-----BEGIN RSA PRIVATE KEY-----"\nparse(HEADER)\n',
        "public.properties": f"checking=MIIBIjANBgkqhkiG9w0BAQEF{BODY}",
        "ca.pem": pem("CERTIFICATE"),
        "ca.yaml": b"data: " + base64.b64encode(pem("CERTIFICATE").encode()),
    }
    taken, notice = attach(write(tmp_path / "app", keys | source))
    assert taken == set(source)
    assert notice.splitlines()[1:] == [f"Private keys: {', '.join(sorted(keys))}"]


def test_copies_and_other_spellings_of_a_file_of_secrets_are_left_out(tmp_path):
    secrets = ("aws/credentials", "prod.env.bak", "terraform.tfstate.backup", ".env-prod")
    source = (".env.example", "credentials.py", "env.py")
    folder = write(tmp_path / "app", dict.fromkeys((*secrets, *source), "x"))
    git(folder, "init")
    git(folder, "add", "--force", ".")
    assert attach(folder)[0] == set(source)


def test_everything_that_is_left_out_is_listed(tmp_path):
    tracked = {".github/ci.yml": "x", "forced.log": "x", ".env": "x", "yarn.lock": "x"}
    others = {".gitignore": "*.log\nout/", "out/a": "x", "node_modules/a.js": "x"}
    folder = write(tmp_path / "app", tracked | others | {"big": "x" * 500_001, "logo": "\1\2" * 9})
    git(folder, "init")
    git(folder, "add", "--force", *tracked)
    taken, notice = attach(folder)
    assert taken == {".github/ci.yml", "forced.log"}
    assert notice.splitlines()[1:] == [
        "Named like a file of secrets: .env",
        "Over 500 kB: big",
        "Not text: logo",
        "Generated: node_modules/, yarn.lock",
        "Hidden, and not tracked by git: .gitignore",
        "Ignored by git: out/",
    ]
    with pytest.raises(FitroomError, match="everything in it is left out"):
        attach(folder / "out")


def test_ask_attaches_a_folder_and_lists_the_rest(fitroom, scripted, tmp_path):
    folder = write(tmp_path / "app", {"a.c": "int a;", "deploy_key": pem("PRIVATE KEY")})
    scripted.replies.append(says("Fine."))
    done = fitroom("ask", "scripted", "Review.", "--engine", scripted.url, "--file", folder)
    sent = json.dumps(scripted.requests)
    assert "Private keys: deploy_key" in done.stderr
    assert "int a;" in sent
    assert BODY not in sent and "deploy_key" not in sent
