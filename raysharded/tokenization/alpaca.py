"""The Alpaca prompt. An adapter answers well only to the exact wording that it was trained on."""

from __future__ import annotations

from collections.abc import Sequence

History = Sequence[tuple[str, str]]
"""Earlier instructions with their responses."""

_TASK = "Below is an instruction that describes a task"
_WITH_INPUT = ", paired with an input that provides further context"
_REQUEST = ". Write a response that appropriately completes the request."


def alpaca(
    instruction: str,
    input_text: str = "",
    keep_empty_input: bool = False,
    system: str = "",
    history: History = (),
) -> str:
    has_input = bool(input_text) or keep_empty_input

    def turn(asked: str, about: str, response: str) -> str:
        section = f"### Input:\n{about}\n\n" if about or keep_empty_input else ""
        return f"### Instruction:\n{asked}\n\n{section}### Response:\n{response}"

    sections = [
        *([system] if system else []),
        _TASK + _WITH_INPUT * has_input + _REQUEST,
        *(turn(asked, "", response) for asked, response in history),
        turn(instruction, input_text, ""),
    ]
    return "\n\n".join(sections)
