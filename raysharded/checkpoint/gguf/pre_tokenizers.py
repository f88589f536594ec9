"""How each byte-level vocabulary splits text into words. A GGUF file only names the way.

The patterns are the model makers' own. llama.cpp approximates those that tell upper case from
lower, so it may not split a word where a capital follows a small letter.
"""

from typing import NamedTuple

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_case(suffix: str = "", only: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace(_DIGITS, _DIGIT)
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_SEED_CODER = _QWEN2.replace(rf"{_SYMBOLS}[\r\n]*", _SYMBOLS)
_TEKKEN = rf"{_by_case()}|{_DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_O200K = rf"{_by_case(f'{_SUFFIX}?')}|{_DIGITS}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_NOT_HAN = r"&&[^\p{Han}]"
_KIMI = rf"\p{{Han}}+|{_by_case(f'{_SUFFIX}?', _NOT_HAN)}|{_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10d0-\u10ff\x{1d400}-\x{1d7ff}]]+",  # No Georgian or math.
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that those before it left."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make."""
    add_bos: bool = False
    """Where the file does not say."""


_BY_NAMES = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "chatglm-bpe dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo": PreTokenizer((_QWEN2,)),
    "seed-coder": PreTokenizer((_SEED_CODER,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2": PreTokenizer((_O200K,)),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "gpt-2 phi-2 mpt olmo mellum exaone4 gigachat a.x-4.0 trillion": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer(_FALCON),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""
