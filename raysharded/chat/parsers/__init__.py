"""Streaming parsers and grammars for each convention of reasoning and tool calls."""

from raysharded.chat.parsers.detection import find_convention
from raysharded.chat.parsers.interface import AnswerRules, Convention, OutputParser

__all__ = ["AnswerRules", "Convention", "OutputParser", "find_convention"]
