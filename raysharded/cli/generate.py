"""`raysharded generate`"""

from __future__ import annotations

import io
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace

from raysharded.cli.parser import chosen_adapter, options_from
from raysharded.cli.sampling_flags import SamplingFlags
from raysharded.config import LoadOptions, Sampling
from raysharded.engine import streams
from raysharded.engine.request import Output
from raysharded.errors import InputError, TooLongError
from raysharded.launch import Launcher
from raysharded.runtime import Runtime
from raysharded.terminal import printable
from raysharded.tokenization.prompts import PromptReader

log = logging.getLogger(__name__)

_MODES = ("prompt", "chat", "instruction")


def run(arguments: Namespace) -> None:
    mode = next((mode for mode in _MODES if getattr(arguments, mode) is not None), None)
    if mode is None and not arguments.interactive:
        raise InputError("Give one of --prompt, --chat, --instruction and --interactive.")
    if arguments.input is not None and mode != "instruction":
        raise InputError("--input goes with --instruction.")
    options = options_from(arguments, LoadOptions)
    adapter = chosen_adapter(arguments, options)
    launcher = Launcher(options)
    conversation = _Conversation(arguments, adapter)

    reader = launcher.preflight()
    if adapter:
        own = launcher.adapters[adapter].prompt_format
        reader = reader.adapted(launcher.checkpoint.format_of(own))
    if mode is None:
        conversation.choose_mode(reader)
    else:
        conversation.mode = mode
        conversation.encode(reader, getattr(arguments, mode))
    with closing(launcher.start()) as runtime:
        if mode is not None:
            conversation.answer(runtime, getattr(arguments, mode))
        if arguments.interactive:
            conversation.converse(runtime)


class _Conversation:
    def __init__(self, arguments: Namespace, adapter: str | None) -> None:
        self._flags, self._defaults = SamplingFlags(arguments), arguments.defaults
        self._adapter, self._as_json = adapter, arguments.json
        self._input: str = arguments.input or ""
        self._history: list[dict[str, str]] = []
        self.mode = "prompt"

    def choose_mode(self, reader: PromptReader) -> None:
        reader.need_tokenizer()
        form = reader.format.instructions or self._defaults.template
        if reader.format.chat_templates and form in (None, "chat"):
            self.mode = "chat"
        elif self._adapter or form:
            self.mode = "instruction"
        log.info("Each line is taken as by --%s.", self.mode)

    def encode(self, reader: PromptReader, text: str) -> tuple[list[int], Sampling]:
        if not text:
            raise InputError(f"The prompt is empty. Give --{self.mode} some text.")
        if self.mode == "chat":
            prompt = self._encode_chat(reader, text)
        elif self.mode == "instruction":
            form = reader.format.instructions or self._defaults.template
            reader = replace(reader, format=replace(reader.format, instructions=form))
            prompt = reader.read_rendered(reader.render_instruction(text, self._input))
        else:
            prompt = reader.read(text)
        return prompt, self._flags.for_prompt(len(prompt))

    def _encode_chat(self, reader: PromptReader, text: str) -> list[int]:
        """The oldest turns are forgotten once the conversation leaves too little room to answer."""
        message = {"role": "user", "content": text}
        alone = reader.read([message])
        while self._history:
            try:
                return reader.read([*self._history, message], min(reader.context // 4, 256))
            except TooLongError:
                del self._history[:2]
                log.warning("The context is full, so the oldest turn is forgotten.")
        return alone

    def answer(self, runtime: Runtime, text: str) -> None:
        prompt, sampling = self.encode(runtime.prompts_for(self._adapter), text)
        raw = self.mode == "prompt"
        starter = runtime.starter(prompt, sampling, self._adapter, continues_text=raw)
        with closing(streams.stream(runtime.engine, [starter])) as stream:
            pieces: Iterator[Output] = (piece for _, piece in stream)
            pieces = _stripped(pieces) if self.mode == "instruction" else pieces
            if self._as_json:
                output = Output.join(pieces)
                print(json.dumps(asdict(output)), flush=True)
            else:
                _show(text if raw and self._defaults.echo else "")
                output = Output.join(_shown(pieces))
        turn = (("user", text), ("assistant", output.text))
        self._history += [{"role": role, "content": content} for role, content in turn]

    def converse(self, runtime: Runtime) -> None:
        """At a terminal a mistake or Ctrl-C ends only that answer."""
        at_terminal = sys.stdin.isatty()
        for line in _lines(at_terminal):
            try:
                self.answer(runtime, line)
            except (InputError, KeyboardInterrupt) as error:
                if not at_terminal:
                    raise
                log.warning("%s", str(error) or "Interrupted. Ctrl-D quits.")


def _lines(at_terminal: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # A stray byte is then one prompt's mistake.
        sys.stdin.reconfigure(errors="surrogateescape")
    while True:
        if at_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if (line := line.removeprefix("\ufeff").rstrip("\r\n")).strip():
            yield line


def _stripped(pieces: Iterator[Output]) -> Iterator[Output]:
    """White space is held back until text follows it."""
    held, begun = "", False
    for piece in pieces:
        text = held + piece.text if begun else piece.text.lstrip()
        kept = text.rstrip()
        held, begun = text[len(kept) :], begun or bool(kept)
        yield replace(piece, text=kept)


def _shown(pieces: Iterator[Output]) -> Iterator[Output]:
    try:
        for piece in pieces:
            _show(piece.text)
            yield piece
    finally:
        print(flush=True)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, errors="replace").decode(encoding)
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
