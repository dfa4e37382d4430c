"""Reads the records of an offline wandb run, for which wandb itself has no reader."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, FILE_HEADER, RECORD_HEADER = 32768, 7, 7
WHOLE, LAST = 1, 4


def records(path):
    content, position, pending = path.read_bytes(), FILE_HEADER, b""
    while position + RECORD_HEADER <= len(content):
        if BLOCK - position % BLOCK < RECORD_HEADER:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += RECORD_HEADER + length
        pending += content[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def read_run(path):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    run = {"config": {}, "summary": {}, "history": [], "exit_code": None, "artifacts": {}, "axes": {}}
    for record in records(path):
        match record.WhichOneof("record_type"):
            case "run":
                run["config"].update(values(record.run.config.update))
                start = record.run
                run.update(id=start.run_id, name=start.display_name, group=start.run_group)
                run.update(project=start.project, job_type=start.job_type, tags=list(start.tags))
                run.update(sweep=start.sweep_id, folder=path.parent)
            case "config":
                run["config"].update(values(record.config.update))
            case "metric":
                run["axes"][record.metric.name or record.metric.glob_name] = record.metric.step_metric
            case "artifact":
                files = {entry.path: entry.local_path for entry in record.artifact.manifest.contents}
                run["artifacts"][record.artifact.name] = {"type": record.artifact.type, "files": files}
            case "summary":
                run["summary"].update(values(record.summary.update))
            case "history":
                run["history"].append(values(record.history.item))
            case "exit":
                run["exit_code"] = record.exit.exit_code
    return run


def read_runs(folder):
    """The offline runs of a run folder, oldest first. Each attempt at a resumed run is one of them."""
    logs = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [read_run(path) for path in logs]
