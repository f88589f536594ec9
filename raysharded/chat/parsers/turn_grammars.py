"""Grammars for a whole answer: free reasoning, and then what the request allows."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable

from raysharded.chat.parsers.argument_grammars import argument_rules
from raysharded.chat.parsers.interface import AnswerRules
from raysharded.chat.parsers.lark import (
    ANY,
    BLANKS,
    Lark,
    Tokens,
    containing,
    either,
    has_token,
    literal,
    without,
)
from raysharded.chat.parsers.scanner import ANY_BLANKS, marker_tokens, tag_tokens
from raysharded.chat.parsers.syntax import (
    Calls,
    JsonArguments,
    NamedCalls,
    ObjectCalls,
    Parameters,
    Syntax,
)
from raysharded.chat.parsers.turns import Phase
from raysharded.engine.grammar import Compiler, check_size, grammar_of
from raysharded.tokenization.tokenizer import Tokenizer


class TurnConstraint(ABC):
    """Schemas are translated when it is made, and the rest once the compiler is at hand."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        markers: Iterable[str],
        rules: AnswerRules,
        arguments: JsonArguments | Parameters,
        end: str = "",
    ) -> None:
        own = marker_tokens(tokenizer, markers)
        tags = tag_tokens(tokenizer) - tokenizer.special_tokens
        self._tokens = Tokens(own, tags.union(own.values()))
        self._required, self._several, self._answer = rules.required, rules.several, rules.answer
        self._candidates: dict[str, list[str]] = {}
        size = len(rules.answer or "")
        for number, tool in enumerate(rules.tools):
            candidates = argument_rules(tool, arguments, end, self._tokens, f"tool{number}")
            self._candidates[tool.name] = candidates
            check_size(size := size + len(candidates[0]))

    def grammar(self, compiler: Compiler) -> str:
        candidates = list(self._candidates.values())
        # Usually it compiles, and then a client that sends the same tools again waits for nothing.
        best = self._with([rules[0] for rules in candidates], compiler)
        if all(len(rules) == 1 for rules in candidates) or compiler.compiles(best):
            return best
        return self._with(compiler.choose(candidates), compiler)

    def _with(self, chosen: list[str], compiler: Compiler) -> str:
        markers, in_text = self._tokens
        lark = Lark(Tokens(markers, in_text - compiler.end_tokens), "turn")
        arguments = dict(zip(self._candidates, map(lark.rule, chosen), strict=True))
        return grammar_of(lark.with_definitions(self._turn(lark, arguments)))

    @abstractmethod
    def _turn(self, lark: Lark, arguments: dict[str, str]) -> str:
        """`arguments` has each tool's rule."""


class TaggedConstraint(TurnConstraint):
    def __init__(
        self, syntax: Syntax, tokenizer: Tokenizer, phase: Phase, rules: AnswerRules
    ) -> None:
        self._syntax, self._phase = syntax, phase
        form = syntax.calls[0] if syntax.calls else None
        if isinstance(form, NamedCalls):
            super().__init__(tokenizer, syntax.markers, rules, form.arguments, form.end)
        else:
            super().__init__(tokenizer, syntax.markers, rules, JsonArguments())

    def _turn(self, lark: Lark, arguments: dict[str, str]) -> str:
        syntax, tags = self._syntax, self._syntax.reasoning
        answer = lark.rule(self._after_reasoning(lark, arguments))
        if not tags:
            return answer
        # A JSON answer cannot begin with the blanks that follow the reasoning.
        blanks = lark.terminal(BLANKS) if self._answer and not syntax.answer else ""
        if self._phase is Phase.ANSWER:
            return f"{blanks} {answer}"
        reasoned = f"{lark.free_text(end=lark.parts(tags.end))} {blanks} {answer}"
        if self._phase is Phase.REASONING:
            return reasoned
        return f"{lark.sequence(BLANKS, *lark.parts(tags.start))} {reasoned} | {answer}"

    def _after_reasoning(self, lark: Lark, arguments: dict[str, str]) -> str:
        syntax = self._syntax
        calls = lark.rule(self._calls(lark, syntax.calls[0], arguments)) if arguments else ""
        if not (self._required or self._answer):
            return self._text_and_calls(lark, calls)
        frames = (syntax.answer.start, syntax.answer.end) if syntax.answer else ("", "")
        opening, closing, last = (
            f"({lark.markup(frame)})?" if frame else "" for frame in (*frames, syntax.turn_end)
        )
        ways = [] if self._required else [f"{lark.rule(self._answer or '')} {closing}"]
        if calls:
            first = f"{self._trigger(lark)} {calls}"
            ways.append(f"{closing} ({first}){'+' * self._repeats()}")
        return f"{opening} {either(ways)} {last}"

    def _repeats(self) -> bool:
        """Whether a further call has a trigger of its own."""
        form = self._syntax.calls[0]
        if isinstance(form, ObjectCalls):
            # Llama's templates refuse a turn with several calls.
            return self._several and bool(form.start) and not form.is_list
        return self._several and not form.section

    def _trigger(self, lark: Lark) -> str:
        syntax = self._syntax
        trigger = lark.sequence(BLANKS, *lark.parts(syntax.triggers[0]))
        return trigger if syntax.calls[0].opening else f"({trigger})?"

    def _text_and_calls(self, lark: Lark, calls: str) -> str:
        """The text holds nothing that the parser would take for the start of anything else."""
        syntax = self._syntax
        starts = [*syntax.triggers] if calls else []
        starts += [syntax.reasoning.start] if syntax.reasoning else []
        spelled = [literal(start) for start in starts if not has_token(lark.parts(start))]
        excluded = [containing(*spelled)] if spelled else []
        is_bare = bool(calls) and not syntax.calls[0].opening
        excluded += [f'(/{ANY_BLANKS}/ "{{" {ANY})'] * is_bare

        def text(end: str = "") -> str:
            return lark.free_text(without(ANY, *excluded), lark.parts(end), starts, syntax.frames)

        if not calls:
            return text()
        if is_bare:
            return f"{text()} | {self._trigger(lark)} {calls}"
        called = f"{text(syntax.triggers[0])} {calls}"
        return f"({called})* {text()}" if self._several else f"{called} | {text()}"

    def _calls(self, lark: Lark, form: Calls, arguments: dict[str, str]) -> str:
        """What follows a trigger."""
        lead = "".join(f"\n{piece}" for piece in form.opening[1:])
        if isinstance(form, ObjectCalls):
            call = lark.rule(either(_object(form, *tool) for tool in arguments.items()))
            more = f'("," " "? {call})*' if self._several and form.is_list else ""
            start = lark.markup(f"{lead}\n") if form.start else ""
            return f"{start} {call} {more} {_closing(lark, form.end)}"

        lead = f"\n{form.start}" if form.section else lead
        before = lark.parts(lead + form.namespace)
        after = lark.parts(form.after_name)
        ids = [[], [*lark.parts(form.before_id), f"/{form.id_pattern}/"]][
            : 1 + bool(form.before_id)
        ]
        ways = (
            f"{either(lark.sequence(*before, literal(name), *id_, *after) for id_ in ids)} {rule}"
            for name, rule in arguments.items()
        )
        call = f"{either(ways)} {_closing(lark, form.end)}"
        if not form.section:
            return call
        return f"({call}){'+' * self._several} {_closing(lark, form.section.end)}"


def _closing(lark: Lark, end: str) -> str:
    return lark.markup(f"\n{end}") if end else ""


def _object(form: ObjectCalls, name: str, arguments: str) -> str:
    """In JSON's own lexemes, since a JSON answer may begin in the same way."""

    def key(text: str) -> str:
        return f'{literal(json.dumps(text))} ":" " "?'

    tool = literal(json.dumps(name, ensure_ascii=False))
    call_id = f'("," " "? {key("id")} /"[a-zA-Z0-9]{{9}}"/)?' if form.has_ids else ""
    return (
        f'"{{" {key("name")} {tool} "," " "? {key(form.arguments_key)} {arguments} {call_id} "}}"'
    )
