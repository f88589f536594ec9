"""A server under mixed traffic: many streams, sampling options, schemas and long prompts."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import string
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from raysharded.bench.client import Client, Stream, stream
from raysharded.bench.report import Comparison, LoadRow, Report, Workload

log = logging.getLogger(__name__)

_SAMPLED = {"temperature": 0.7, "top_p": 0.9}
_ONE, _SHORT, _MIXED, _LONG = (500, 500), (50, 200), (200, 3000), (30_000, 30_000)
_FIRST_TOKENS = 20
_END_TOKEN = "<|end|>"


class _Case(NamedTuple):
    name: str
    streams: int
    requests: int
    prompt_tokens: tuple[int, int]
    """The least and the most."""
    new_tokens: int
    settings: dict[str, Any]


class LoadBench:
    def __init__(self, client: Client, work: Workload, vocabulary: int, report: Report) -> None:
        self._client, self._work, self._report = client, work, report
        self._vocabulary, self._chance = vocabulary, np.random.default_rng(0)

    def run(self) -> None:
        asyncio.run(self._run())

    async def _run(self) -> None:
        tokens, rounds, report = self._work.new_tokens, self._work.repeats, self._report
        # An item takes at least a token, so no model can end this early.
        words = {"type": "array", "items": {"type": "string"}, "minItems": tokens}
        schema = {"type": "json_schema", "json_schema": {"name": "words", "schema": words}}
        kinds: dict[str, dict[str, Any]] = {
            "greedy": {},
            "sampled": _SAMPLED,
            "penalties": _SAMPLED | {"top_k": 20, "presence_penalty": 1.5},
            "JSON schema": {"response_format": schema},
        }
        for settings in kinds.values():
            await self._measure(_Case("warm-up", 4, 4, _SHORT, min(tokens, 16), settings))
        cases = [_Case("first token", 1, _FIRST_TOKENS, _ONE, 1, {})]
        for streams, prompts in ((1, _ONE), (64, _SHORT)):
            cases += [_Case(k, streams, streams * rounds, prompts, tokens, kinds[k]) for k in kinds]
        cases += [
            _Case("sampled", 64, 64 * rounds, _MIXED, tokens, _SAMPLED),
            _Case("sampled", 256, 256 * max(rounds - 1, 1), _SHORT, tokens, _SAMPLED),
            _Case("sampled", 1, 1, _LONG, tokens, _SAMPLED),
        ]
        report.load = [row for case in cases if (row := await self._measure(case))]
        greedy = {row.streams: row.tokens_per_second for row in report.load if row.case == "greedy"}
        for row in report.load:
            if row.case in ("penalties", "JSON schema"):
                case = f"{row.streams} stream(s) with {row.case}, against greedy"
                speeds = (row.tokens_per_second, greedy[row.streams])
                report.comparisons.append(Comparison(case, "tokens/s", *speeds))
        if _LONG[1] < report.context:
            report.comparisons.append(await self._behind_a_long_prompt())

    async def _measure(self, case: _Case) -> LoadRow | None:
        label = f"{case.name}, {case.streams} stream(s), prompts up to {case.prompt_tokens[1]}"
        if case.prompt_tokens[1] + case.new_tokens > self._report.context:
            self._report.skipped[label] = f"the context is {self._report.context} tokens"
            return None
        log.info("Measuring %s.", label)
        prompts = [self._prompt(*case.prompt_tokens) for _ in range(case.requests)]
        read, runs = sum(map(len, prompts)), list[Stream]()
        async with self._client.session(case.streams) as session:

            async def client() -> None:
                while prompts:
                    runs.append(
                        await stream(session, prompts.pop(), case.new_tokens, case.settings)
                    )

            began = time.perf_counter()
            await asyncio.gather(*(client() for _ in range(case.streams)))
            seconds = time.perf_counter() - began
        gaps = np.concatenate([np.diff(run.arrivals) for run in runs])
        decodes = case.new_tokens > 1 and len(gaps) > 0
        return LoadRow(
            case=case.name,
            streams=case.streams,
            prompt_tokens=case.prompt_tokens,
            tokens_per_second=sum(run.tokens for run in runs) / seconds,
            prompt_tokens_per_second=read / seconds,
            first_token_seconds=median(map(_first_token_seconds, runs)),
            gap_p99_seconds=float(np.percentile(gaps, 99)) if decodes else None,
        )

    async def _behind_a_long_prompt(self) -> Comparison:
        async with self._client.session(2) as session:
            long = asyncio.create_task(stream(session, self._prompt(*_LONG), 1))
            while not (long.done() or await asyncio.to_thread(self._is_running)):
                await asyncio.sleep(0.01)
            runs = [await stream(session, self._prompt(*_SHORT), 1), await long]
        case = f"first token of a short prompt behind one of {_LONG[1]} tokens, against that one's"
        return Comparison(case, "ms", *(1000 * _first_token_seconds(run) for run in runs))

    def _is_running(self) -> bool:
        return bool(self._client.get("/status")["running"])

    def _prompt(self, least: int, most: int) -> list[int]:
        """New each time, so that the prefix cache does not help."""
        length = self._chance.integers(least, most, endpoint=True)
        return self._chance.integers(self._vocabulary, size=length).tolist()


def _first_token_seconds(run: Stream) -> float:
    return run.arrivals[0] - run.sent


def save_word_tokenizer(vocabulary: int, folder: Path) -> None:
    """Bytes and made-up words, so that random weights stream text and can follow a schema."""
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
    words = ("\u0120" + "".join(letters) for letters in itertools.chain.from_iterable(spellings))
    pieces = itertools.chain([_END_TOKEN], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(vocabulary), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_TOKEN])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_TOKEN}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
