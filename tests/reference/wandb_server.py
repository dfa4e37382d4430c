"""As much of wandb's server as runs, `wandb sync`, `wandb sweep` and `wandb agent` need, on loopback."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "kernwerk", "entity": {"id": "e", "name": "team"}}


class Server(ThreadingHTTPServer):
    """Set `fault` to an HTTP status, or to "silent", to have that as the answer from then on."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.sweep, self.jobs, self.stop_runs = None, None, [], False
        self.runs = defaultdict(lambda: {"history": {}, "summary": {}, "config": {}, "exit_code": None})
        self.uploads, self.closed = {}, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    @property
    def environment(self):
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,  # By default a cloud's own address.
        }

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that give up break their connections."""

    def stream(self, run_id, body):
        run = self.runs[run_id]
        for name, chunk in body.get("files", {}).items():
            rows = dict(enumerate(chunk["content"], chunk["offset"]))
            if name == "wandb-history.jsonl":
                run["history"].update({line: json.loads(row) for line, row in rows.items()})
            elif name == "wandb-summary.json":
                run["summary"] = json.loads(chunk["content"][-1])
        if body.get("complete"):
            run["exit_code"] = body.get("exitcode", 0)
        return {"exitcode": None, "limits": {}, "stopped": self.stop_runs}

    def graphql(self, query, given):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        answer = getattr(self, f"_{operation}", None)
        return {"data": answer(given) if answer else {}}

    def _Viewer(self, given):
        user = {"id": "u", "entity": "team", "username": "team", "name": "team", "flags": "{}"}
        return {"viewer": {**user, "email": None, "admin": False, "deletedAt": None, "teams": {"edges": []}}}

    _GetViewer = _GetDefaultEntity = _Viewer

    def _UpsertBucket(self, given):
        run_id = given.get("name") or given["id"]
        run = self.runs[run_id]
        run.update({key: given[key] for key in ("groupName", "sweep", "displayName") if given.get(key)})
        if given.get("config"):
            run["config"] = {key: entry["value"] for key, entry in json.loads(given["config"]).items()}
        bucket = {"id": run_id, "name": run_id, "displayName": run.get("displayName"), "project": PROJECT}
        return {"upsertBucket": {"bucket": {**bucket, "sweepName": run.get("sweep")}, "inserted": True}}

    def _RunResumeStatus(self, given):
        if given["name"] not in self.runs:
            return {"model": {**PROJECT, "bucket": None}}
        run = self.runs[given["name"]]
        bucket = {
            **dict.fromkeys(["id", "name"], given["name"]),
            **{"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "wandbConfig": '{"t": 1}'},
            "config": json.dumps({key: {"value": value} for key, value in run["config"].items()}),
            "summaryMetrics": json.dumps(run["summary"]),
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps([json.dumps(row) for row in run["history"].values()][-1:]),
        }
        return {"model": {**PROJECT, "bucket": bucket}}

    def _RunStoppedStatus(self, given):
        return {"project": {"run": {"stopped": self.stop_runs}}}

    def _CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": f"{self.url}/{given['run']}/{name}"} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def _ArtifactType(self, given):
        return {"project": {"artifact": None}}

    def _CreateArtifact(self, given):
        # The answer for content that the server has already, which ends the exchange.
        artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def _UpsertSweep(self, given):
        self.sweep = given["config"]
        return {
            "upsertSweep": {"sweep": {"name": "sweep1", "project": PROJECT}, "configValidationWarnings": []}
        }

    def _GetSweep(self, given):
        sweep = {"__typename": "Sweep", "id": "s", "name": "sweep1", "state": "RUNNING", "config": self.sweep}
        unknown = dict.fromkeys(["displayName", "description", "bestLoss", "updatedAt", "runCountExpected"])
        more = {"method": "grid", "createdAt": "2025-01-01T00:00:00", "runCount": 0, "runs": {"edges": []}}
        return {"project": {"sweep": {**sweep, **unknown, **more}}}

    _SweepWithRuns = _GetSweep

    def _CreateAgent(self, given):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def _Heartbeat(self, given):
        commands = []
        if self.jobs and not json.loads(given["runState"]):
            run_id, values = self.jobs.pop(0)
            arguments = {key: {"value": value} for key, value in values.items()}
            commands.append({"type": "run", "run_id": run_id, "program": "kernwerk", "args": arguments})
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    _AgentHeartbeat = _Heartbeat


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, answer = self.server, {}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if (fault := server.fault) == "silent":
            server.closed.wait()
            return
        if fault:
            answer = {"errors": [{"message": "refused"}]}
        elif self.path == "/graphql":
            request = json.loads(body)
            answer = server.graphql(request["query"], request.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            answer = server.stream(self.path.split("/")[-2], json.loads(body))
        else:
            server.uploads[self.path] = body
        content = json.dumps(answer).encode()
        self.send_response(fault or 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_GET = do_POST

    def log_message(self, *arguments):
        pass
