"""Calls the app in this thread, at a fraction of `TestClient`'s cost. No background job runs."""

import asyncio
import json
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    body: dict


class DirectClient:
    def __init__(self, app):
        self._app, self.scheduler = app, app.state.scheduler
        self._runner = asyncio.Runner()

    def request(self, method, path, body=None):
        sent = []
        content = b"" if body is None else json.dumps(body).encode()
        path, _, query = path.partition("?")
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(content)),
        ]
        scope = {"type": "http", "method": method, "headers": headers}
        scope |= {"path": path, "raw_path": path.encode(), "query_string": query.encode()}

        async def receive():
            return {"type": "http.request", "body": content}

        async def send(message):
            sent.append(message)

        self._runner.get_loop().run_until_complete(self._app(scope, receive, send))
        return Reply(sent[0]["status"], json.loads(b"".join(m.get("body", b"") for m in sent)))

    def close(self):
        self._runner.close()
        self.scheduler.close()
