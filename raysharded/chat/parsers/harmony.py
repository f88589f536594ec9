"""gpt-oss's Harmony, in which a turn is several messages, each on a channel.

A message is a header, `<|message|>` and a body. The header names the channel and, for a call, the
recipient, in either order.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from raysharded.chat.messages import Tool
from raysharded.chat.parsers.arguments import JsonReader
from raysharded.chat.parsers.interface import AnswerRules
from raysharded.chat.parsers.lark import Lark, Part, either, literal
from raysharded.chat.parsers.output import Call
from raysharded.chat.parsers.scanner import MAX_HEADER, MalformedError, Markers, Reader, Scanner
from raysharded.chat.parsers.syntax import JsonArguments
from raysharded.chat.parsers.turn_grammars import TurnConstraint
from raysharded.chat.parsers.turns import Phase, TokenParser, marked_text
from raysharded.engine.text import Decode
from raysharded.tokenization.tokenizer import Tokenizer

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN, _CALL, _RETURN = "<|constrain|>", "<|call|>", "<|return|>"
_MARKERS = (START, CHANNEL, MESSAGE, END, _CONSTRAIN, _CALL, _RETURN)
_NEXT = f"{END}{START}assistant"
_FUNCTIONS = "functions."
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_WORDS = re.compile(
    r"\s*(<\|start\|>)?(assistant)?\s*(<\|channel\|>\w*)?\s*(<\|constrain\|>\w*)?"
)


def _open_header(prompt: Sequence[int], tokenizer: Tokenizer) -> str | None:
    """Of the message in whose body the prompt ends, if it does."""
    markers, token = Markers(tokenizer, _MARKERS), tokenizer.added_tokens.get(START)
    first = next((i for i in reversed(range(len(prompt))) if prompt[i] == token), 0)
    last = marked_text(tokenizer, markers, prompt[first:]).rpartition(markers.mark(START))[2]
    header, found, body = last.partition(markers.mark(MESSAGE))
    return markers.unmark(header) if found and markers.mark(END) not in body else None


def _phase_in(header: str | None) -> Phase:
    if header is None:
        return Phase.BEFORE_REASONING
    is_analysis = _CHANNEL_NAME.findall(header)[-1:] == ["analysis"]
    return Phase.REASONING if is_analysis and not _recipient(header) else Phase.ANSWER


def _recipient(header: str) -> str:
    return next((name for name in _RECIPIENT.findall(header) if name != "assistant"), "")


class _HarmonyParser(TokenParser):
    def __init__(
        self,
        tokenizer: Tokenizer,
        decode: Decode,
        prompt: Sequence[int],
        tools: Sequence[Tool],
        continues: bool,
    ) -> None:
        self._header = _open_header(prompt, tokenizer)
        self._analyses = 0
        markers = Markers(tokenizer, _MARKERS)
        super().__init__(tokenizer, decode, markers, tools, prompt if continues else ())

    def _closing(self) -> str:
        """With tools the model chooses its next message, unless it has chosen to reason again."""
        may_call = self._output.tools and self._analyses == 1
        return _NEXT if may_call else f"{_NEXT}{CHANNEL}final{MESSAGE}"

    def _read(self, scanner: Scanner) -> Reader[None]:
        header, output = self._header, self._output
        while True:
            if header is None:
                self._phase = Phase.BEFORE_REASONING
                if (yield from scanner.at_end()):
                    return
                header = yield from self._read_header(scanner)
            self._phase = _phase_in(header)
            self._analyses += self.reasoning
            if recipient := _recipient(header):
                yield from self._read_call(scanner, recipient)
            else:
                prose = output.reasoning if self.reasoning else output.text
                if (yield from scanner.until((END,), prose.write)):
                    prose.interrupt("\n")
            yield from scanner.accept(END, _CALL, _RETURN)
            header = None

    def _read_header(self, scanner: Scanner) -> Reader[str]:
        parts: list[str] = []
        stop = yield from scanner.until((MESSAGE, END), parts.append, MAX_HEADER)
        header = "".join(parts)
        if stop == MESSAGE:
            yield from scanner.accept(MESSAGE)
            return header
        # The model left out `<|message|>`, or the whole header.
        if not (scanner.truncated and header.lstrip().startswith(("<|", "to="))):
            is_analysis = _phase_in(header) is Phase.REASONING
            prose = self._output.reasoning if is_analysis else self._output.text
            prose.write(_HEADER_WORDS.sub("", header, count=1) if "<|" in header else header)
        return f"{CHANNEL}analysis" if _phase_in(header) is Phase.REASONING else ""

    def _read_call(self, scanner: Scanner, recipient: str) -> Reader[None]:
        ends, output = (END, _CALL, _RETURN), self._output
        call, start = Call(output), scanner.position
        call.set_name(recipient.removeprefix(_FUNCTIONS))
        if not (call.tool or recipient.startswith(_FUNCTIONS)):
            # A built-in tool, such as `python`, which nobody is there to run.
            yield from scanner.until(ends, lambda _: None)
            return
        with suppress(MalformedError):
            yield from JsonReader(scanner, call.write).arguments()
            yield from scanner.blanks()
            if call.tool and ((yield from scanner.peek(*ends)) or scanner.ended):
                call.complete()
                return
        if scanner.ended:
            scanner.skip_rest()
        call.abandon(f"to={recipient} {scanner.since(start)}", scanner.truncated)
        yield from scanner.until(ends, output.text.write)


class _HarmonyConstraint(TurnConstraint):
    """At most one analysis and one call, since `<|call|>` ends the turn."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], rules: AnswerRules) -> None:
        super().__init__(tokenizer, _MARKERS, rules, JsonArguments())
        self._phase = _phase_in(_open_header(prompt, tokenizer))

    def _turn(self, lark: Lark, arguments: dict[str, str]) -> str:
        text = lark.free_text(end=lark.parts(END), banned=_MARKERS)
        ended = f"{text} {lark.markup(f'{START}assistant')}"
        answer = lark.rule(self._answer) if self._answer else lark.free_text(banned=_MARKERS)
        kinds = ("", " json", f"{_CONSTRAIN}json", f" {_CONSTRAIN}json")
        body = lark.rule(either(lark.markup(kind + MESSAGE) for kind in kinds))

        calls = [f"{_call_header(lark, name)} {body} {rule}" for name, rule in arguments.items()]
        finals = [] if self._required else [f"{lark.markup(f'{CHANNEL}final')} {body} {answer}"]
        last = lark.rule(either(calls + finals))
        if calls and not (self._required or self._answer):
            last = lark.rule(f"({lark.markup(f'{CHANNEL}commentary{MESSAGE}')} {ended})? {last}")
        if self._phase is Phase.ANSWER:
            return f"{lark.markup(_NEXT)} {last}" if self._required else answer
        if self._phase is Phase.REASONING:
            return f"{ended} {last}"
        return f"({lark.markup(f'{CHANNEL}analysis{MESSAGE}')} {ended})? {last}"


def _call_header(lark: Lark, name: str) -> str:
    recipient = literal(f" to={_FUNCTIONS}{name}")
    channel: list[Part] = [*lark.parts(CHANNEL), '("commentary" | "analysis")']
    return either((lark.sequence(recipient, *channel), lark.sequence(*channel, recipient)))


@dataclass(frozen=True)
class Harmony:
    has_tools: bool = True
    name: str = "harmony"

    def parser(
        self,
        tokenizer: Tokenizer,
        decode: Decode,
        prompt: Sequence[int],
        tools: Sequence[Tool],
        continues: bool = False,
    ) -> TokenParser:
        return _HarmonyParser(tokenizer, decode, prompt, tools, continues)

    def constraint(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        rules: AnswerRules,
        continues: bool = False,
    ) -> TurnConstraint:
        return _HarmonyConstraint(tokenizer, prompt, rules)

    def call_id(self, name: str, number: int) -> str | None:
        return None
