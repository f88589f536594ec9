"""A row as one model gets it: training's own examples, and the question of its last turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raysharded.config import TrainOptions
from raysharded.evaluation.questions import Question, chat_answer_format, last_turn
from raysharded.tokenization.prompts import PromptReader
from raysharded.training.examples import Encoded, Encoder, Example
from raysharded.training.objectives import OBJECTIVES
from raysharded.training.pairs import EncodedPairs
from raysharded.training.preferences import Preference
from raysharded.training.prompt_rows import PromptRow
from raysharded.training.rows import Chat, Instruction, Pair, Row, Sample


@dataclass(frozen=True)
class Case:
    row: Any
    """As the objective's reader gives it."""
    examples: Sequence[Example] = ()
    """Those that count in the loss: of a preference row, its chosen side."""
    rejected: Sequence[Example] = ()
    question: Question | None = None
    template: str | None = None
    """`chat` or the name of an instruction template. None for a raw prompt."""
    cut: bool = False

    @property
    def sample(self) -> Sample:
        """Of a row with an answer."""
        return self.row.chosen if isinstance(self.row, Preference) else self.row.sample

    @property
    def request(self) -> str:
        """What its question answers, without any template."""
        if isinstance(self.row, PromptRow):
            prompt = self.row.prompt
            return prompt if isinstance(prompt, str) else prompt[-1]["content"]
        match self.sample:
            case Instruction(instruction, about):
                return f"{instruction}\n\n{about}" if about else instruction
            case Chat(messages, answers):
                return messages[answers[-1] - 1]["content"]
        assert isinstance(self.sample, Pair)
        return self.sample.prompt


class CaseReader:
    def __init__(self, reader: PromptReader, options: TrainOptions) -> None:
        self._reader, self._options = reader, options
        self._objective = OBJECTIVES[options.objective](options)
        self._encoder = self._objective.encoder(reader)
        self._answers_only = Encoder(reader, options.model_copy(update={"train_on_prompt": False}))

    def count_items(self, row: Any) -> int:
        """How many it gives of the items that training splits for validation."""
        return len(self._objective.items(self._encoder.encode([row])))

    def read(self, row: Any) -> Case | str:
        """For a row that training skips, the cause."""
        encoded = self._encoder.encode([row])
        if encoded.skipped:
            causes = encoded.skipped_by_cause(self._reader.context)
            return next(cause for cause, rows in causes.items() if rows)
        case = Case(row, encoded.examples, template=self._template(encoded), cut=bool(encoded.cut))
        if isinstance(row, PromptRow):  # Rewards get the answer unparsed, as in training.
            return replace(case, examples=(), question=Question(encoded.examples[0].tokens))
        if isinstance(encoded, EncodedPairs):
            [pair] = encoded.pairs()
            case = replace(case, examples=pair.chosen, rejected=pair.rejected)
        # With a part of its prompt or of its answer missing, a row would ask something else.
        if case.cut or not isinstance(case.sample, Instruction | Pair | Chat):
            return case
        return replace(case, question=self._question(case))

    def _template(self, encoded: Encoded) -> str | None:
        if encoded.has_instructions:
            return self._reader.format.instructions
        return "chat" if encoded.has_chats else None

    def _question(self, case: Case) -> Question | None:
        sample, examples = case.sample, case.examples
        if isinstance(sample, Instruction) and not sample.output.strip():
            return None  # Only its history has answers.
        if self._options.train_on_prompt:
            examples = self._answers_only.encode([Row(case.row.where, sample)]).examples
        tools = sample.tools if isinstance(sample, Chat) else None
        answer_format = chat_answer_format(self._reader, tools) if case.template == "chat" else None
        return last_turn(self._reader, examples[-1], answer_format) if examples else None
