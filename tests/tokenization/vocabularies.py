"""Small tokenizers of each kind, chat templates, and varied text."""

import io
import json
import random
import shutil

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from tests import support

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|pause|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
KINDS = ("byte level", "prepending", "metaspace", "stripping")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
)
WITH_TOOLS = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}{# <think></think> #}"
    + CHATML.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n"
        "</tool_call>{% endfor %}",
    )
)

_PARTS = [
    *"the and of Hat theme don't I'LL 42 2026 3.14 x_y camelCase <b> [1] <| |> < >".split(),  # noqa: SIM905
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", ".", ",", '"', "\\", "{}", "/"),
    *(
        "中文",
        "é",
        "e\u0301",
        "Жук",
        "🙂",
        "👩‍👧",
        "\u00a0",
        "\u200b",
        "▁",
        "ﬁ",
        "\x00",
        "\U000f0000",
    ),
]


def varied_text(chance, extra=()):
    return "".join(chance.choices([*_PARTS, *extra], k=chance.randint(1, 12)))


def varied_texts(count, extra=()):
    chance = random.Random(0)
    return ["and  42", *(varied_text(chance, extra) for _ in range(count))]


def sentencepiece_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(varied_texts(300)),
        model_writer=model,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def byte_level():
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(varied_texts(300), trainer)
    return inner


def save_vocabulary(folder, kind, template=WITH_TOOLS):
    """With a config. Returns the file as the `tokenizers` library reads it."""
    folder.mkdir(exist_ok=True)
    if kind == "prepending":
        support.save_tokenizer(folder)
    elif kind == "metaspace":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    else:
        byte_level().save(str(folder / "tokenizer.json"))
    inner = Tokenizer.from_file(str(folder / "tokenizer.json"))
    inner.add_special_tokens([AddedToken(text, rstrip=kind == "stripping") for text in SPECIAL])
    inner.add_tokens([AddedToken(text, normalized=False) for text in MARKERS])
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(template)
    support.llama_config(vocab_size=inner.get_vocab_size(), eos_token_id=None).save_pretrained(
        folder
    )
    return inner


def save_chat_model(folder, template=WITH_TOOLS):
    """A random model whose vocabulary is the tiny one with ChatML's tokens."""
    size = len(support.VOCABULARY) + len(SPECIAL) + len(MARKERS)
    settings = {"vocab_size": size, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    support.save_llama(folder, **settings)
    config = (folder / "config.json").read_bytes()
    inner = save_vocabulary(folder, "prepending", template)
    (folder / "config.json").write_bytes(config)
    return inner


def copy_small_files(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def checkpoint(model, **options):
    return Checkpoint(LoadOptions(model=model, **options), "none")
