"""A server that speaks only OpenAI's chat protocol, with answers from a function of the test's.

A token is four characters. Like a real server, it refuses a prompt that overflows its context.
"""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fitroom.core.server import Endpoint


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            self.reply(404, json.dumps({"error": "Not found"}))
            return
        server = self.server
        server.bodies.append(body)
        characters = sum(len(message["content"]) for message in body["messages"])
        if server.shows_calls:
            characters += sum(len(str(each.get("tool_calls", ""))) for each in body["messages"])
        tokens = characters // 4 + server.tool_tokens * len(body.get("tools", ()))
        if tokens + body["max_tokens"] > server.context:
            self.reply(400, json.dumps({"error": "The prompt exceeds the context length."}))
            return
        time.sleep(tokens * server.seconds_per_token)  # It keeps no prompt cache.
        delta = server.answer(body)
        if "error" in delta:
            self.reply(400, json.dumps(delta))
            return
        choice = {"delta": delta, "finish_reason": delta.pop("finish_reason", "stop")}
        chunk = {"choices": [choice], "usage": {"prompt_tokens": tokens}}
        self.reply(200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def chat_only(answer, context=4096, seconds_per_token=0, shows_calls=True, tool_tokens=50):
    """Yield the endpoint, and the list of the requests that it gets."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = answer
        server.context = context
        server.seconds_per_token = seconds_per_token
        server.shows_calls = shows_calls
        server.tool_tokens = tool_tokens
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield (
                Endpoint(f"http://127.0.0.1:{server.server_port}", "", "m", "openai"),
                server.bodies,
            )
        finally:
            server.shutdown()
