"""A server of OpenAI's chat protocol that is not llama.cpp, with the habits of other engines.

It has no /health and no key unless it is told to. It answers with what it was started with.
"""

import argparse
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="its-own")
parser.add_argument("--port", type=int)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--context", type=int)
parser.add_argument("--key")
parser.add_argument("--lists", nargs="*", default=["its-name"])
parser.add_argument("--busy", type=int, default=0, help="Chat requests that get 503 at first.")
parser.add_argument("--strict", action="store_true", help="Refuse fields that OpenAI lacks.")
parser.add_argument("--holds-mib", type=int, default=0)
parser.add_argument("--in-child", action="store_true", help="Serve from a child's own session.")
options = parser.parse_args()
KEY = options.key or os.environ.get("PLAIN_KEY")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models" and options.lists:
            models = [{"id": name, "context_length": options.context} for name in options.lists]
            self.reply(200, json.dumps({"data": models}))
        else:
            self.reply(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if KEY and self.headers["Authorization"] != f"Bearer {KEY}":
            self.reply(401)
        elif options.busy:
            options.busy -= 1
            self.reply(503)
        elif options.strict and "chat_template_kwargs" in body:
            self.reply(400)
        elif body["model"] not in (options.lists or [options.model]):
            self.reply(404)
        else:
            facts = {"file": options.model, "pid": os.getpid(), "folder": str(Path.cwd()), **body}
            chunks = [{"choices": [{"delta": {"content": text}}]} for text in json.dumps(facts)]
            events = [*map(json.dumps, chunks), "[DONE]"]
            self.reply(200, "".join(f"data: {event}\n\n" for event in events))

    def reply(self, status, text=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


if options.in_child:
    arguments = [word for word in sys.argv if word != "--in-child"]
    subprocess.run([sys.executable, *arguments], start_new_session=True)
else:
    held = b"x" * (options.holds_mib << 20)
    ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()
