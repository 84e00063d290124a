"""How the Chat page holds up: a long fast stream, a long chat, and a search of a large store.

Parts: stream, open, search, table, formulas. The window is the real one, on a virtual display. The
stream is scripted, since no model here writes 250 tokens a second, and comes from another process.
"""

import itertools
import os
import random
import re
import statistics
import subprocess
import sys
import time
from functools import partial

from fitroom.chat.conversation import Conversation, Message, Role, Stats
from fitroom.core.measurement import Timings
from tests.rig.chat_server import ScriptedServer, finish, token
from tests.rig.display import virtual_display

TOKENS = int(os.environ.get("BENCH_CHAT_TOKENS", 20_000))
TOKENS_PER_S = 250
BEAT_MS = 2
WORDS = [
    "the",
    "of",
    "a",
    "to",
    "and",
    "in",
    "that",
    "is",
    "for",
    "it",
    "with",
    "as",
    "model",
    "memory",
    "layer",
    "token",
    "context",
    "speed",
    "cache",
    "expert",
    "card",
    "answer",
    "because",
    "between",
    "through",
    "without",
    "another",
    "example",
    "therefore",
    "however",
]
QUERIES = ("the", "th", "model memory", "because exam", "北京", "w4321", "nowhere")


def sentences(rng, count):
    def sentence():
        words = [rng.choice(WORDS) for _ in range(rng.randint(8, 16))]
        words[3] = rng.choice([f"w{rng.randrange(50_000)}", f"**{words[3]}**", f"`{words[3]}`"])
        return " ".join(words).capitalize() + "."

    return " ".join(sentence() for _ in range(count))


def code(number, lines):
    body = (f'    total += f(x[{n}], "item {number}") * {n}.5  # step {n}' for n in range(lines))
    return f"```python\ndef part_{number}(x):\n" + "\n".join(body) + "\n"


def section(rng, n):
    """Every formula differs from every other, so none comes from a cache."""
    rows = "".join(
        f"| {rng.choice(WORDS)} | {n * row} | {rng.choice(WORDS)} |\n" for row in range(5)
    )
    return (
        f"## Part {n}\n\n{sentences(rng, 4)} So $x_{{{n}}}^2 + \\alpha$ holds.\n\n"
        f"$$\n\\int_0^{{{n}}} \\frac{{e^{{-x^2}}}}{{\\sqrt{{x + {n}}}}} dx = \\sum_k k^2\n$$\n\n"
        + "".join(f"- {sentences(rng, 1)}\n" for _ in range(3))
        + f"\n{code(n, 8)}```\n\n| Name | Size | Kind |\n|---|--:|---|\n{rows}\n"
    )


def pieces(text):
    return re.findall(r"\s*(?:\w{1,6}|\S{1,2})|\s+$", text)


def long_answer():
    """Prose, lists, tables, code and math. Its last twentieth is a code fence left open."""
    rng, tokens = random.Random(1), []
    numbers = itertools.count(1)
    while len(tokens) < TOKENS * 0.95:
        tokens += pieces(section(rng, next(numbers)))
    return (tokens + pieces(code(0, TOKENS // 100)))[:TOKENS]


def serve():
    def paced():
        began = time.perf_counter()
        for number, text in enumerate(long_answer()):
            time.sleep(max(began + number / TOKENS_PER_S - time.perf_counter(), 0))
            yield token(text)
        yield finish("length")

    with ScriptedServer(context=131_072) as server:
        server.replies.append(paced())
        print(server.url, flush=True)
        sys.stdin.read()


def wait_for(condition, beat=lambda: None):
    from PySide6.QtCore import QEventLoop, Qt, QTimer

    loop, timer = QEventLoop(), QTimer(interval=BEAT_MS, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(lambda: (beat(), condition() and loop.quit()))
    timer.start()
    loop.exec()


def stream(window, page):
    from fitroom.core.task import Task
    from fitroom.launch.request import Request

    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url = server.stdout.readline().decode().strip()
        window.runtime.client.run(Request("scripted", {"engine": url}), Task())
        wait_for(lambda: page.composer.box.isVisible() and page.chat.id)
        beats, frames = [], []
        page.painted.connect(lambda tokens: frames.append((tokens, time.process_time())))
        page.composer.box.setPlainText("Write at length.")
        page.composer.box.submitted.emit()
        wait_for(
            lambda: page.painted_tokens == TOKENS and not window.runtime.answers.live.value,
            lambda: beats.append(time.perf_counter()),
        )

    def token_cost_us(start, end):
        first, began = max((f for f in frames if f[0] <= start * TOKENS), default=frames[0])
        last, ended = min(f for f in frames if f[0] >= end * TOKENS)
        return round((ended - began) / (last - first) * 1e6)

    stalls = sorted(later - earlier for earlier, later in itertools.pairwise(beats))
    seconds = beats[-1] - beats[0]
    return {
        "longest_stall_ms": round(stalls[-1] * 1000, 1),
        "stalls_over_50_ms": sum(stall > 0.05 for stall in stalls),
        "painted_tps": round(TOKENS / seconds, 1),
        "frames_per_s": round(len(frames) / seconds, 1),
        # The whole process's time, this benchmark's own timer included.
        "token_cost_early_us": token_cost_us(0.1, 0.3),
        "token_cost_late_us": token_cost_us(0.75, 0.95),
    }


def stored_chat(rng, count, answer):
    stats = Stats("Qwen3.6-35B-A3B", "UD-Q4_K_M", Timings(400, 900, 0, 44.8, 400, 230, 300, 240))
    messages = (
        Message(n + 1, n, Role.ASSISTANT, answer(n), stats=stats)
        if n % 2
        else Message(
            n + 1, n or None, Role.USER, sentences(rng, 1) + "我明天去北京。" * (n % 50 == 0)
        )
        for n in range(count)
    )
    return Conversation(title=sentences(rng, 1)[:40], messages=tuple(messages))


def open_chat(window, page):
    """From the request until the last message, formulas included, is on the screen."""
    rng, controller = random.Random(2), window.runtime.answers.controller

    def is_shown(chat_id):
        view = page.chat.id == chat_id and page.transcript.view(-1)
        return view and view.body.caught_up

    times = []
    for run in range(5):
        chat = stored_chat(rng, 2000, lambda n, run=run: section(rng, n + 2000 * (run + 1)))
        [chat_id] = controller.store.add_chats([chat])
        began = time.perf_counter()
        controller.open(chat_id)
        wait_for(lambda chat_id=chat_id: is_shown(chat_id))
        window.repaint()
        times.append(round((time.perf_counter() - began) * 1000))
    # The first includes loading the math font and the lexer, unless the stream ran before it.
    return {"open_ms": statistics.median(times), "open_first_ms": times[0]}


def open_answer(name, text, window, page):
    """From the request until its first text is shown, all of its text, and all of its formulas."""
    controller, beats, times = window.runtime.answers.controller, [], {}
    [chat_id] = controller.store.add_chats([stored_chat(random.Random(4), 2, lambda _: text)])
    stages = {
        "first_text": lambda body: not body.document().isEmpty(),
        "all_text": lambda body: body.has_all_text,
        "whole": lambda body: body.caught_up,
    }

    def has_reached(stage):
        view = page.chat.id == chat_id and page.transcript.view(-1)
        return view and stages[stage](view.body)

    beats.append(time.perf_counter())
    controller.open(chat_id)
    for stage in stages:
        wait_for(partial(has_reached, stage), lambda: beats.append(time.perf_counter()))
        window.repaint()
        times[f"{name}_{stage}_ms"] = round((time.perf_counter() - beats[0]) * 1000)
    stall = max(later - earlier for earlier, later in itertools.pairwise(beats))
    return times | {f"{name}_stall_ms": round(stall * 1000, 1)}


def table(window, page):
    rows = (f"| {n} | {WORDS[n % len(WORDS)]} | {n * n} |\n" for n in range(2000))
    return open_answer(
        "table", "| Row | Word | Square |\n|--:|---|--:|\n" + "".join(rows), window, page
    )


def formulas(window, page):
    lines = (f"Step {n} gives $\\frac{{x_{{{n}}}}}{{2}} + \\beta$ here.\n\n" for n in range(900))
    return open_answer("formulas", "".join(lines), window, page)


def search(window, page):
    """From the key press until the list shows the result. The figure is the slowest query's."""
    rng, controller = random.Random(3), window.runtime.answers.controller
    answers = [sentences(rng, 6) for _ in range(5000)]
    controller.store.add_chats(
        stored_chat(rng, 100, lambda _: rng.choice(answers)) for _ in range(1000)
    )
    listed, times = [], {}
    page.sidebar.listed.connect(listed.append)
    for query in QUERIES * 3:
        rest = time.perf_counter() + 0.05  # a feed's snapshots come at most 30 a second
        wait_for(lambda rest=rest: time.perf_counter() > rest)
        began = time.perf_counter()
        page.sidebar.search.setText(query)
        wait_for(lambda query=query: listed[-1:] == [query])
        page.sidebar.repaint()
        times.setdefault(query, []).append((time.perf_counter() - began) * 1000)
    medians = {query: round(statistics.median(runs)) for query, runs in times.items()}
    return {"search_ms": max(medians.values()), "search_by_query_ms": medians}


def measure(folder, only):
    with virtual_display():
        from PySide6.QtWidgets import QApplication

        from fitroom.storage.workspace import Workspace
        from fitroom.ui.kit.job import finish_jobs
        from fitroom.ui.kit.theme import apply_theme
        from fitroom.ui.runtime import Runtime
        from fitroom.ui.window import MainWindow

        app = QApplication([])
        apply_theme(app, "light")
        window = MainWindow(Runtime(Workspace.default()))
        window.show()
        window.show_page("chat")
        page, results = window.page("chat"), {}
        wait_for(lambda: page.chat.id)
        parts = {"stream": stream, "open": open_chat, "table": table, "formulas": formulas}
        for name, part in (parts | {"search": search}).items():
            if only in (None, name):
                results |= part(window, page)
        finish_jobs()
        window.runtime.close()
        app.shutdown()
    return results


if __name__ == "__main__":
    serve()
