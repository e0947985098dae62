"""A scripted provider that speaks OpenAI's two APIs and Anthropic's, and a webhook.

A request's own `script` field says how it is answered:

    command  what the model asks the tool `bash` to run
    errors   [status, headers] for the first tries
    hold     the reply stops after its text, until `release` is set
    cut      the connection is dropped after its text
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"input_tokens": 30, "output_tokens": 12}


def chat(text, command):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    calls = [{"index": 0, "id": "c1", "type": "function", "function": function}] if command else []
    common = {"id": "r1", "created": 1, "model": "scripted", "surprise": 7}
    usage = {"prompt_tokens": 30, "completion_tokens": 12, "total_tokens": 42}
    reason = "tool_calls" if command else "stop"

    def chunk(delta, finish=None, **more):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return {**common, "object": "chat.completion.chunk", "choices": choices, **more}

    message = {"role": "assistant", "content": text, "tool_calls": calls}
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    whole = {**common, "object": "chat.completion", "choices": choices, "usage": usage}
    deeds = [chunk({"tool_calls": calls}), chunk({}, reason, usage=usage), "[DONE]"]
    return whole, [chunk({"role": "assistant", "content": text})], deeds


def responses(text, command):
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": "m1", "role": "assistant", "content": [part]}
    call = {"type": "function_call", "call_id": "c1", "name": "bash"}
    call["arguments"] = json.dumps({"command": command})
    whole = {"id": "r1", "object": "response", "output": [message, call], "usage": USAGE}
    whole["surprise"] = 7
    where = {"output_index": 0, "content_index": 0, "item_id": "m1"}
    talk = [
        {"type": "response.created", "response": {**whole, "output": [], "usage": None}},
        {"type": "response.output_item.added", "item": {**message, "content": []}, **where},
        {"type": "response.content_part.added", "part": {**part, "text": ""}, **where},
        {"type": "response.output_text.delta", "delta": text, "logprobs": [], **where},
        {"type": "response.output_item.done", "item": message, **where},
    ]
    steps = [f"response.output_item.{step}" for step in ("added", "done")]
    deeds = [{"type": step, "item": call, "output_index": 1} for step in steps]
    return whole, talk, [*deeds, {"type": "response.completed", "response": whole}]


def messages(text, command):
    use = {"type": "tool_use", "id": "c1", "name": "bash", "input": {"command": command}}
    whole = {"id": "r1", "type": "message", "role": "assistant", "model": "scripted"}
    whole |= {"content": [{"type": "text", "text": text}, use], "usage": USAGE, "surprise": 7}

    def block(index, start, delta):
        return [
            {"type": "content_block_start", "index": index, "content_block": start},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]

    talk = block(0, {"type": "text", "text": ""}, {"type": "text_delta", "text": text})
    given = {"type": "input_json_delta", "partial_json": json.dumps(use["input"])}
    end = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": USAGE}
    deeds = [*block(1, {**use, "input": {}}, given), end, {"type": "message_stop"}]
    return whole, [{"type": "message_start", "message": {**whole, "content": []}}, *talk], deeds


DIALECTS = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        provider = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/webhook":
            provider.announced.append(body)
            return self.answer(200 if provider.takes_news else 503, {})
        with provider.lock:
            tries = sum(it["body"] == body for it in provider.seen)
            provider.seen.append({"path": self.path, "headers": self.headers, "body": body})
            text = f"answer {len(provider.seen)}"
        script = provider.script(body)
        if errors := script.get("errors", [])[tries:]:
            status, headers = errors[0]
            return self.answer(status, {"error": {"message": f"scripted {status}"}}, headers)
        if self.path not in DIALECTS:
            return self.answer(200, {"input_tokens": 5})
        whole, talk, deeds = DIALECTS[self.path](text, script.get("command"))
        if body.get("stream"):
            self.begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
            self.stream(talk)
        if script.get("hold"):
            provider.release.wait()
        if script.get("cut"):
            self.close_connection = True
        elif body.get("stream"):
            self.stream(deeds)
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.answer(200, whole)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in {"x-request-id": "q1", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, status, content, headers=None):
        body = json.dumps(content).encode()
        kind = {"content-type": "application/json", "content-length": len(body)}
        self.begin(status, kind | (headers or {}))
        self.wfile.write(body)

    def stream(self, events):
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.announced, self.takes_news = [], [], True
        self.lock, self.release = threading.Lock(), threading.Event()
        self.script = lambda body: body.get("script", {})
        threading.Thread(target=self.serve_forever, daemon=True).start()
