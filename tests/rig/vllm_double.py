"""Stands in for `vllm`, which needs a real GPU. It computes nothing.

It takes only flags that vLLM 0.35 has, and its routes, stream, metrics and error messages follow
that version's source. DOUBLE_LONGEST is the context that fits.
"""

import argparse
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

THOUGHT = ["Let", " me", " think", " first."]
ANSWER = ["Counting:"] + [f" w{n}" for n in range(1, 200)]
counts = dict.fromkeys(("running", "answers", "tokens", "drafted", "accepted"), 0)


def parser():
    cli = argparse.ArgumentParser("vllm", allow_abbrev=False)
    cli.add_argument("--version", action="version", version="0.35.0")
    cli.add_argument("command", choices=["serve"])
    cli.add_argument("model")
    numbers = "port tensor-parallel-size pipeline-parallel-size max-model-len max-num-seqs nnodes"
    kinds = {
        int: f"{numbers} node-rank",
        float: "gpu-memory-utilization cpu-offload-gb",
        str: "host served-model-name master-addr",
        json.loads: "speculative-config",
    }
    for kind, names in kinds.items():
        for name in names.split():
            cli.add_argument(f"--{name}", type=kind)
    switches = "language-model-only enable-auto-tool-choice headless disable-uvicorn-access-log"
    for name in switches.split():
        cli.add_argument(f"--{name}", action="store_true")
    cli.add_argument("--kv-cache-dtype", choices=["auto", "fp8"])
    cli.add_argument("--reasoning-parser", choices=["qwen3", "gemma4", "glm45"])
    tools = ["qwen3_coder", "hermes", "gemma4", "glm45", "openai", "mistral"]
    cli.add_argument("--tool-call-parser", choices=tools)
    return cli


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        given = self.server.given
        if self.path == "/metrics":
            names = {
                "num_requests_running": "running",
                "request_success_total": "answers",
                "generation_tokens_total": "tokens",
                "spec_decode_num_draft_tokens_total": "drafted",
                "spec_decode_num_accepted_tokens_total": "accepted",
            }
            labels = f'{{engine="0",model_name="{given.served_model_name}"}}'
            self.reply(200, "".join(f"vllm:{n}{labels} {counts[k]}.0\n" for n, k in names.items()))
        elif self.path == "/health":
            self.reply(200, "")
        elif self.allowed():
            model = {"id": given.served_model_name, "owned_by": "vllm"}
            self.reply(200, json.dumps({"data": [model | {"max_model_len": given.max_model_len}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.allowed():
            return
        if body["model"] != self.server.given.served_model_name:
            error = {"message": f"The model `{body['model']}` does not exist.", "code": 404}
            self.reply(404, json.dumps({"error": error}))
            return
        self.reply(200, "", "text/event-stream")
        counts["running"] += 1
        try:
            self.answer(body)
        except OSError:
            pass  # the client has left, which ends the request
        finally:
            counts["running"] -= 1

    def answer(self, body):
        thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        deltas = [{"reasoning": word} for word in THOUGHT if thinks]
        deltas += [{"content": word} for word in ANSWER]
        deltas = deltas[: body.get("max_tokens")]
        for number, delta in enumerate(deltas):
            time.sleep(0.003)
            counts["tokens"] += 1
            if self.server.given.speculative_config:
                counts["drafted"] += 1
                counts["accepted"] += number % 2
            self.event({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        counts["answers"] += 1
        reason = "length" if len(deltas) == body.get("max_tokens") else "stop"
        self.event({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        if body.get("stream_options", {}).get("include_usage"):
            usage = {"prompt_tokens": 9, "completion_tokens": len(deltas)}
            self.event({"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")

    def allowed(self):
        if self.headers.get("Authorization") == f"Bearer {os.environ['VLLM_API_KEY']}":
            return True
        self.reply(401, '{"error": "Unauthorized"}')
        return False

    def event(self, value):
        self.wfile.write(f"data: {json.dumps(value)}\n\n".encode())

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def main():
    given = parser().parse_args()
    print("Loading safetensors checkpoint shards:  50% Completed | 21/42", flush=True)
    if given.max_model_len > (longest := int(os.getenv("DOUBLE_LONGEST", 1 << 30))):
        sys.exit(f"ValueError: the estimated maximum model length is {longest}.")
    server = ThreadingHTTPServer((given.host, given.port), Handler)
    server.given = given
    server.serve_forever()


if __name__ == "__main__":
    main()
