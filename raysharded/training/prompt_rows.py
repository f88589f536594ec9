"""Rows that have a prompt to complete, and whatever else their rewards need."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from raysharded.errors import InputError
from raysharded.terminal import OnProgress
from raysharded.tokenization.chat_template import Chat
from raysharded.tokenization.prompts import Rendered, instruction_messages
from raysharded.training.chat_requests import chat_request, render_request
from raysharded.training.examples import BATCH_ROWS, Encoded, Encoder, Whole, sample_hash
from raysharded.training.fields import CHAT_FIELDS, MEDIA_FIELDS, SYSTEM_FIELDS, Fields
from raysharded.training.files import Record
from raysharded.training.messages import history_messages, read_messages
from raysharded.training.rows import Instruction, is_turns, leave_out, read_each

_ASKING_FIELDS = (
    "prompt",
    *CHAT_FIELDS,
    "instruction",
    "question",
    "query",
    "problem",
    "input",
    "text",
)
"""The first of these that a row has is its prompt."""


class PromptRow(NamedTuple):
    where: str
    prompt: str | list[Any]
    """As rewards get it: text, or messages."""
    asked: str | Chat | Instruction
    """As the model gets it. Text goes into no template."""
    columns: dict[str, Any]
    """All but `prompt`."""


def check_prompts(records: list[Record]) -> list[PromptRow]:
    found = zip(read_each(records, _read), records, strict=True)
    return [PromptRow(where, *read, _columns(record.fields)) for (where, read), record in found]


def _columns(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): value for name, value in row.items() if name != "prompt"}


def _read(row: Fields) -> tuple[str | list[Any], str | Chat | Instruction]:
    for media in row.filled(MEDIA_FIELDS):
        raise leave_out(media, f"the row has {media}, and a prompt can only be text. Remove it")
    if (name := row.first(_ASKING_FIELDS)) is None:
        found = ", ".join(map(repr, row.values))[:200] or "nothing"
        raise ValueError(
            f"the row has no prompt; it has {found}. It needs prompt, messages, instruction or "
            "question. Map another name as in --columns prompt=task"
        )
    system = row.text(*SYSTEM_FIELDS, default="")
    if name in CHAT_FIELDS or is_turns(row.values[name]):
        chat = _chat(row, row.listed(name), system, has_answer=name != "prompt")
        return list(chat.messages), chat
    if not (text := row.text(name)).strip():
        raise ValueError(f"{name} is empty")
    if name in ("prompt", "text"):
        return text, text
    about = row.text(*(("context",) if name == "input" else ("input", "context")), default="")
    earlier = row.listed("history") if row.filled(["history"]) else []
    turns = [message["content"] for message in read_messages(history_messages(earlier), "", 0)[0]]
    history = tuple(zip(turns[::2], turns[1::2], strict=True))
    return f"{text}\n\n{about}" if about else text, Instruction(text, about, "", system, history)


def _chat(row: Fields, given: list[Any], system: str, has_answer: bool) -> Chat:
    """A conversation's own last answer is for rewards to compare with, not for the model to see."""
    messages, _ = read_messages(given, system, 0)
    if has_answer and messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise ValueError("the prompt has no messages")
    tools = row.listed("tools") if row.filled(["tools"]) else None
    name = "chat_template_kwargs"
    return Chat(messages, tools or None, variables=row.mapping(name) if row.filled([name]) else {})


@dataclass
class EncodedPrompts(Encoded):
    """Each example is a prompt."""

    kept: list[PromptRow] = field(default_factory=list)
    """By example."""
    max_new_tokens: int = 0

    @property
    def outcome(self) -> str:
        return f"{len(self.lengths)} prompts"

    def skipped_by_cause(self, cutoff: int) -> dict[str, list[str]]:
        cause = (
            f"a prompt that leaves no room for the --max-new-tokens of {self.max_new_tokens} "
            f"within the --cutoff-len of {cutoff} tokens"
        )
        return {cause: self.skipped}

    def extend(self, later: Encoded) -> None:
        assert isinstance(later, EncodedPrompts)
        super().extend(later)
        self.kept += later.kept


class _Hashed(NamedTuple):
    """Without the other columns, which may hold anything."""

    asked: object

    @classmethod
    def of(cls, row: PromptRow) -> Self:
        return cls(vars(row.asked) if isinstance(row.asked, Chat) else row.asked)


class PromptEncoder(Encoder):
    def encode(self, rows: list[Any], on_progress: OnProgress | None = None) -> EncodedPrompts:
        hashes = bytearray().join(sample_hash(_Hashed.of(row)) for row in rows)
        kinds = {type(row.asked) for row in rows}
        encoded = EncodedPrompts(hashes, Instruction in kinds, Chat in kinds)
        encoded.max_new_tokens = self.options.max_new_tokens
        for start in range(0, len(rows), BATCH_ROWS):
            tokenizer, batch = self.reader.need_tokenizer(), rows[start : start + BATCH_ROWS]
            texts = [self._render(row) for row in batch]
            tokenized = tokenizer.encode_batch([rendered.text for rendered in texts])
            for row, rendered, ids in zip(batch, texts, tokenized, strict=True):
                ids = tokenizer.with_start(ids) if rendered.add_special_tokens else ids
                self._add_prompt(row, ids, encoded)
            if on_progress:
                on_progress(start + len(batch), len(rows))
        return encoded

    def for_workers(self, rows: list[Any]) -> list[Any]:
        """The rewards' columns stay in this process: they may be large, or hold code."""
        return [row._replace(columns={"place": place}) for place, row in enumerate(rows)]

    def from_workers(self, encoded: Encoded, rows: list[Any]) -> Encoded:
        assert isinstance(encoded, EncodedPrompts)
        return replace(encoded, kept=[rows[row.columns["place"]] for row in encoded.kept])

    def _render(self, row: PromptRow) -> Rendered:
        reader = self.reader
        try:
            match row.asked:
                case Chat(messages, tools, variables=variables):
                    return render_request(reader, chat_request(reader, messages, tools, variables))
                case Instruction(instruction, about, _, system, history):
                    if reader.format.instructions == "chat":
                        messages = instruction_messages(instruction, about, system, history)
                        return render_request(reader, chat_request(reader, messages))
                    return reader.render_instruction(instruction, about, system, history)
                case text:
                    return Rendered(str(text), add_special_tokens=True)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None

    def _add_prompt(self, row: PromptRow, ids: list[int], encoded: EncodedPrompts) -> None:
        """A prompt that lost its end would ask something else, so it is cut only from the left."""
        room = self.reader.context - self.options.max_new_tokens
        if len(ids) > room > 1 and self.options.truncate == "left":
            start = int(ids[0] == self.reader.need_tokenizer().start_token)
            ids = ids[:start] + ids[start - room :]
            encoded.cut.append(row.where)
        if not 0 < len(ids) <= room:
            encoded.skipped.append(row.where)
            return
        self._check_ids(row.where, whole := Whole(ids, bytes(len(ids))))
        encoded.add(whole)
        encoded.kept.append(row)
