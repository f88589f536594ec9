"""`raysharded finetune --server`: run the job on a server, and fetch its adapter."""

from __future__ import annotations

import json
import logging
import os
import time
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub.utils import httpx

from raysharded.cli.parser import given
from raysharded.cli.progress import training_progress
from raysharded.config import FinetuneOptions, LoadOptions, keys_in_environment, to_key
from raysharded.errors import InputError, RayShardedError, summary
from raysharded.training.eval_dataset import read_eval_records
from raysharded.training.files import MAX_JOB_BYTES, Record
from raysharded.training.output import LOG_FILE, Output
from raysharded.training.row_source import RowSource
from raysharded.training.snapshots import ADAPTER_FILES
from raysharded.training.trainer import Trained, summarize

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 60
# The server tokenizes the examples before it answers.
_CREATE_SECONDS = 1800

Json = dict[str, Any]


class _UnreachableError(RayShardedError):
    pass


def _choose_key(given: str | None) -> str | None:
    if not given:
        keys = keys_in_environment("admin_key") or keys_in_environment("api_key")
        return keys[0] if keys else None
    try:
        return to_key(given)
    except ValueError as error:
        raise InputError(f"The API key {error}.") from None


class _Server:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = httpx.URL(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.host:
                raise ValueError("it must be like http://127.0.0.1:8000")
            if parts.port is not None and not 0 < parts.port < 2**16:
                raise ValueError("its port is out of range")
        except (ValueError, httpx.InvalidURL) as error:
            raise InputError(f"--server {url} is no address: {error}.") from None
        key = _choose_key(key)
        self._url = str(parts).rstrip("/").removesuffix("/v1")
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        # Not the hub's own session, which obeys its offline mode. httpx drops the key when a
        # redirect leads to another origin.
        self._client = httpx.Client(headers=headers, follow_redirects=True)

    def close(self) -> None:
        self._client.close()

    def send(self, path: str, body: bytes | None = None) -> bytes:
        try:
            answer = self._client.request(
                "GET" if body is None else "POST",
                f"{self._url}/v1/fine_tuning/jobs{path}",
                content=body,
                timeout=_CREATE_SECONDS if body else _PATIENCE_SECONDS,
            )
        except httpx.HTTPError as error:
            raise _UnreachableError(f"No answer from {self._url}: {summary(error)}") from None
        if not answer.is_success:
            message = f"HTTP {answer.status_code}"
            with suppress(ValueError, LookupError, TypeError):
                message = answer.json()["error"]["message"]
            kind = _UnreachableError if answer.is_server_error else InputError
            raise kind(f"{self._url} answers: {message}")
        return answer.content

    def call(self, path: str, body: bytes | None = None) -> Json:
        content = self.send(path, body)
        try:
            return json.loads(content)
        except ValueError:
            raise _UnreachableError(f"The answer from {self._url} is not JSON.") from None

    def call_patiently(self, path: str) -> Json:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(_UnreachableError):
                return self.call(path)
            time.sleep(1)
        return self.call(path)


def finetune(arguments: Namespace, options: FinetuneOptions, records: list[Record]) -> Trained:
    if options.objective == "grpo" or options.reward:
        raise InputError(
            "--objective grpo and --reward do not go with --server: rewards run only in your own "
            "process, and their code is never sent to a server."
        )
    rows = {"examples": _checked(records, options)}
    if options.eval_dataset or options.eval_split:
        rows["validation_examples"] = _checked(read_eval_records(options), options)
    with closing(_Server(arguments.server, arguments.api_key)) as server:
        return _finetune(server, arguments, options, rows)


def _checked(records: list[Record], options: FinetuneOptions) -> list[Any]:
    RowSource(records, options)  # Raises for a bad row by its line, which the server cannot know.
    return [record.fields for record in records]


def _finetune(
    server: _Server, arguments: Namespace, options: FinetuneOptions, rows: Json
) -> Trained:
    body, fetched = _request(arguments, options, rows), False
    if folder := Path(options.output).expanduser() if options.output else None:
        fetched = (
            options.resume
            and folder.is_dir()
            and {p.name for p in folder.iterdir()} == {*ADAPTER_FILES}
        )
        if not (options.overwrite or fetched) and folder.is_dir() and any(folder.iterdir()):
            raise InputError(
                f"{folder} already exists and is not empty. Replace it with --overwrite, or give "
                "only --name."
            )
        Output(folder, resume=False, overwrite=True).close()  # Raises now, not at the end.
    server.call("")  # A wrong key is found before the examples are sent.
    try:
        job = server.call("", body)
    except (KeyboardInterrupt, SystemExit):
        log.warning("The server may run the job all the same. See its /v1/fine_tuning/jobs.")
        raise
    path = f"/{quote(job['id'])}"
    if fetched and not (job["resumed_step"] or options.overwrite):
        server.call(f"{path}/cancel", b"")
        raise InputError(f"The server has no run to resume, and {folder} holds another's adapter.")
    try:
        entries = _follow(server, path, job)
    except (KeyboardInterrupt, SystemExit):
        server.call(f"{path}/cancel", b"")
        log.warning("The job is cancelled. The server saves it, and --resume goes on from there.")
        raise
    log.info("The server now serves %s.", job["name"])
    if folder:
        _fetch(server, path, folder)
    result = str(folder.absolute()) if folder else job["name"]
    return summarize(entries, job["examples"], result, job["cut"], job["skipped"])


def _fetch(server: _Server, path: str, folder: Path) -> None:
    files = {name: server.send(f"{path}/files/{name}") for name in ADAPTER_FILES}
    if all((folder / n).is_file() and (folder / n).read_bytes() == files[n] for n in files):
        return  # As when it is the server's own folder.
    with Output(folder, resume=False, overwrite=True) as output:
        output.begin(None)
        with output.new_adapter() as new:
            (folder / LOG_FILE).unlink(missing_ok=True)
            for name, content in files.items():
                (new / name).write_bytes(content)


def _request(arguments: Namespace, options: FinetuneOptions, rows: Json) -> bytes:
    local = [
        *given(arguments, LoadOptions).keys() - {"model"},
        *["tensorboard"] * options.tensorboard,
    ]
    if local or arguments.skip or arguments.resume_checkpoint:
        flag = min(local, default="skip" if arguments.skip else "resume_checkpoint")
        raise InputError(f"--{flag.replace('_', '-')} does not go with --server.")
    name = arguments.name or (options.output and Path(os.path.abspath(options.output)).name)  # noqa: PTH100
    if not name:
        raise InputError("Name the adapter with --name, or with a folder for it in --output.")
    request = {"name": name, "model": arguments.model} | rows
    body = json.dumps(options.stated | request, default=str, ensure_ascii=False).encode(
        errors="replace"
    )
    if len(body) > MAX_JOB_BYTES:
        raise InputError(f"A job may have {MAX_JOB_BYTES} bytes, and this one has {len(body)}.")
    return body


def _follow(server: _Server, path: str, job: Json) -> list[Json]:
    entries: list[Json] = []
    done, lost = job["resumed_step"], (job["cut"], job["skipped"])
    log.info(
        "Job %s trains %s on %d rows, from step %d.",
        job["id"],
        job["name"],
        job["examples"],
        done + 1,
    )
    if any(lost):
        why = "no answer that fits"
        why += ", or the same answer twice" * (job["settings"].get("objective") == "dpo")
        log.warning("%d row(s) were cut, and %d skipped for having %s.", *lost, why)
    with training_progress(done, job["steps"], job["settings"]["logging_steps"]) as show:
        while True:
            job = server.call_patiently(f"{path}?after={len(entries)}")
            for entry in job["log"]:
                entries.append(entry)
                if entry["step"] > done:
                    show(entry)
            if job["status"] == "succeeded":
                return entries
            if job["status"] == "failed":
                raise RayShardedError(f"The job failed: {job['error']['message']}")
            if job["status"] == "cancelled":
                raise RayShardedError("The job was cancelled on the server. --resume goes on.")
            time.sleep(_POLL_SECONDS)
