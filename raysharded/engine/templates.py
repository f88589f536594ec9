"""The Alpaca prompt. An adapter answers well only to the exact wording that it was trained on."""

from __future__ import annotations

_TASK = "Below is an instruction that describes a task"
_WITH_INPUT = ", paired with an input that provides further context"
_REQUEST = ". Write a response that appropriately completes the request."


def alpaca(instruction: str, input_text: str = "", keep_empty_input: bool = False) -> str:
    """Alpaca-LoRA leaves an empty input out; llmtune and falcontune keep its section."""
    has_input = bool(input_text) or keep_empty_input
    sections = [
        _TASK + _WITH_INPUT * has_input + _REQUEST,
        f"### Instruction:\n{instruction}",
        *([f"### Input:\n{input_text}"] if has_input else []),
        "### Response:\n",
    ]
    return "\n\n".join(sections)
