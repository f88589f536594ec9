"""A tiny model that thinks and calls tools, and a way to dictate what it answers."""

import re

from transformers import AddedToken, AutoTokenizer

from raysharded.engine.request import Generation
from tests import support

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = """
{%- for m in messages %}
  {%- if m.role == "system" and not loop.first %}{{ raise_exception("A late system turn.") }}
  {%- endif %}
  {%- if loop.first and tools %}{{ "<|im_start|>tools\\n" + tools | tojson + "<|im_end|>\\n" }}
  {%- endif %}
  {{- "<|im_start|>" + m.role + "\\n" }}
  {%- if m.reasoning_content %}{{ "<think>\\n" + m.reasoning_content + "\\n</think>\\n\\n" }}
  {%- endif %}
  {%- if m.content is string %}{{ m.content }}{% else %}{% for p in m.content or () %}
    {{- p.text if p.type == "text" else "<|vision_start|><|image_pad|><|vision_end|>" }}
  {%- endfor %}{% endif %}
  {%- for c in m.tool_calls %}
    {{- '<tool_call>\\n{"name": "' + c.function.name + '", "arguments": ' }}
    {{- c.function.arguments | tojson + "}\\n</tool_call>" }}
  {%- endfor %}
  {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\\n" }}
  {%- if enable_thinking is false %}{{ "<think>\\n\\n</think>\\n\\n" }}{% endif %}
{%- endif %}"""


def save_model(folder, template=TEMPLATE, markers=MARKERS, special=SPECIAL, **overrides):
    size = len(support.VOCABULARY) + len(markers) + len(special)
    settings = {"vocab_size": size, "num_hidden_layers": 2, "max_position_embeddings": 4096}
    support.save_llama(folder, **settings | overrides)
    extend_tokenizer(folder, template, markers, special)
    return folder


def extend_tokenizer(folder, template, markers, special):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def call(name, arguments):
    """As that template writes one. `arguments` is JSON text."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tokens_of(tokenizer, text):
    """Added tokens as such, and all else byte by byte."""
    added = tokenizer.added_tokens
    parts = re.split(f"({'|'.join(map(re.escape, added))})", text)
    return [t for p in parts for t in ([added[p]] if p in added else support.byte_tokens(p))]


class Script:
    """Each request takes the next reply: a text, or a function of the prompt's text.

    The model still runs, so the scheduler and the prefix cache are the real ones. A token that the
    engine forces takes the place of the reply's.
    """

    def __init__(self, monkeypatch, tokenizer):
        self.tokenizer, self.replies, self.prompts = tokenizer, [], []

        def dictate(request, positions):
            if not hasattr(request, "reply"):
                request.reply = self._next_reply(request.tokens[: request.prompt_length])
            last, start = len(request.reply) - 1, request.prompt_length
            return {position: request.reply[min(position - start, last)] for position in positions}

        monkeypatch.setattr(Generation, "forced_tokens", dictate)

    def say(self, *replies):
        self.replies += replies

    def tokens(self, text):
        return tokens_of(self.tokenizer, text)

    def _next_reply(self, prompt):
        self.prompts.append(self.tokenizer.decode(prompt, self.tokenizer.special_tokens))
        reply = self.replies.pop(0) if self.replies else "The script has ended."
        text = reply(self.prompts[-1]) if callable(reply) else reply
        return [*self.tokens(text), self.tokenizer.end_token]
