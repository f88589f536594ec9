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
from typing import TextIO

from raysharded.chat import images
from raysharded.chat.events import fold
from raysharded.chat.messages import ChatRequest, Message, Thinking
from raysharded.chat.output import ChatOutput, ChatPiece, events_of
from raysharded.chat.prompt import ChatPrompt, read_chat
from raysharded.cli.parser import chosen_adapter, note_unread_sampling, options_from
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
    if arguments.image and mode != "chat":
        raise InputError("--image goes with --chat.")
    if arguments.reasoning_effort and mode not in ("chat", None):
        raise InputError("--reasoning-effort goes with --chat.")
    options = options_from(arguments, LoadOptions)
    note_unread_sampling(arguments)
    if arguments.image and options.vision:  # Stated, it does not give way to the context.
        options = options.model_copy(update={"vision": True})
    adapter = chosen_adapter(arguments, options)
    conversation = _Conversation(arguments, adapter)
    launcher = Launcher(options)

    reader = launcher.preflight()
    if adapter:
        own = launcher.adapters[adapter].prompt_format
        reader = reader.adapted(launcher.checkpoint.format_of(own))
    if mode is None:
        conversation.choose_mode(reader)
    else:
        conversation.mode = mode
        conversation.check(reader, getattr(arguments, mode))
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
        self._images = [images.from_file(path) for path in arguments.image or ()]
        """For the next message."""
        self._thinking = Thinking.of(arguments.reasoning_effort)
        self._history: list[Message] = []
        self.mode = "prompt"

    def choose_mode(self, reader: PromptReader) -> None:
        reader.need_tokenizer()
        form = reader.format.instructions or self._defaults.template
        if reader.format.chat_templates and form in (None, "chat"):
            self.mode = "chat"
        elif self._adapter or form:
            self.mode = "instruction"
        log.info("Each line is taken as by --%s.", self.mode)

    def check(self, reader: PromptReader, text: str) -> None:
        if not text:
            raise InputError(f"The prompt is empty. Give --{self.mode} some text.")
        if self.mode == "chat":
            self._flags.for_prompt(len(self._encode_chat(reader, text).tokens))
        else:
            self._encode(reader, text)

    def _encode(self, reader: PromptReader, text: str) -> tuple[list[int], Sampling]:
        if self.mode == "instruction":
            form = reader.format.instructions or self._defaults.template
            reader = replace(reader, format=replace(reader.format, instructions=form))
            prompt = reader.read_rendered(reader.render_instruction(text, self._input))
        else:
            prompt = reader.read(text)
        return prompt, self._flags.for_prompt(len(prompt))

    def _encode_chat(self, reader: PromptReader, text: str) -> ChatPrompt:
        """The oldest turns are forgotten once the conversation leaves too little room to answer."""
        request = ChatRequest([Message("user", [*self._images, text])], thinking=self._thinking)
        alone = read_chat(reader, request)
        while self._history:
            try:
                whole = replace(request, messages=[*self._history, *request.messages])
                return read_chat(reader, whole, min(reader.context // 4, 256))
            except TooLongError:
                del self._history[:2]
                log.warning("The context is full, so the oldest turn is forgotten.")
        return alone

    def answer(self, runtime: Runtime, text: str) -> None:
        (self._chat if self.mode == "chat" else self._complete)(runtime, text)

    def _chat(self, runtime: Runtime, text: str) -> None:
        prompt = self._encode_chat(runtime.prompts_for(self._adapter), text)
        sampling = self._flags.for_prompt(len(prompt.tokens))
        starter = runtime.chat_starter(prompt, sampling, self._adapter)
        with closing(streams.stream(runtime.engine, [starter])) as stream:
            pieces: Iterator[Output] = (piece for _, piece in stream)
            output = ChatOutput.of(ChatPiece.join(pieces if self._as_json else _printed(pieces)))
        if self._as_json:
            fields = asdict(output)
            del fields["tool_calls"]
            print(json.dumps(fields), flush=True)
        if output.reasoning and not output.text and output.finish_reason == "length":
            log.warning("The model was still thinking. Raise --max-new-tokens.")
        answer = Message("assistant", [output.text], output.reasoning)
        self._history += Message("user", [*self._images, text]), answer
        self._images = []

    def _complete(self, runtime: Runtime, text: str) -> None:
        prompt, sampling = self._encode(runtime.prompts_for(self._adapter), text)
        raw = self.mode == "prompt"
        starter = runtime.starter(prompt, sampling, self._adapter, continues_text=raw)
        with closing(streams.stream(runtime.engine, [starter])) as stream:
            pieces: Iterator[Output] = (piece for _, piece in stream)
            pieces = _stripped(pieces) if self.mode == "instruction" else pieces
            if self._as_json:
                print(json.dumps(asdict(Output.join(pieces))), flush=True)
                return
            try:
                _show(text if raw and self._defaults.echo else "", sys.stdout)
                for piece in pieces:
                    _show(piece.text, sys.stdout)
            finally:
                print(flush=True)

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


def _printed(pieces: Iterator[Output]) -> Iterator[Output]:
    """The reasoning goes to stderr, so that a pipe gets only the answer."""
    reasons = False
    try:
        for piece in pieces:
            new = fold(events_of(piece))
            _show(new.reasoning, sys.stderr)
            reasons = reasons or bool(new.reasoning)
            if reasons and (new.text or new.finish):
                _show("\n\n", sys.stderr)
                reasons = False
            _show(new.text, sys.stdout)
            yield piece
    finally:
        print(flush=True)


def _show(text: str, file: TextIO) -> None:
    encoding = file.encoding or "utf-8"
    text = text.encode(encoding, errors="replace").decode(encoding)
    print(printable(text) if file.isatty() else text, end="", file=file, flush=True)
