"""A stand-in for the Hugging Face Hub's server."""

import base64
import json

from tests.monitor.support import Blank, site


class _Hub(Blank):
    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"{self.server.url}/flock/model"
        answer = {"url": url, "commitUrl": f"{url}/commit/{40 * '0'}", "commitOid": 40 * "0"}
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif "/commit/" in self.path:
            if self.server.refusals:
                return self.answer(self.server.refusals.pop(0), b"{}", [("Retry-After", "0")])
            files = [item["value"] for item in map(json.loads, body.splitlines()) if item["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        else:
            self.server.created = json.loads(body)
        return self.answer(200, json.dumps(answer).encode())


def hub_stand_in(refusals=()):
    """It answers the first commits with these statuses."""
    return site(_Hub, files={}, refusals=list(refusals))
