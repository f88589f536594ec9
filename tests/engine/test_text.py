import random

import pytest

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions
from raysharded.engine.text import Detokenizer, StopFilter

WORDS = ["the", " the", " a", " ", "\n", "é", "中文", "🙂", "👩‍👩‍👧", " , ", "n't", "ह"]


@pytest.fixture(scope="module", params=["tiny", "smollm"])
def tokenizer(request):
    model = request.getfixturevalue(request.param)
    return Checkpoint(LoadOptions(model=model), "none").tokenizer


@pytest.mark.parametrize("seed", range(25))
def test_pieces_join_to_the_text_and_split_no_character(tokenizer, seed):
    rng = random.Random(seed)
    tokens = tokenizer.encode("".join(rng.choices(WORDS, k=25)))
    cuts = [n for n in range(1, len(tokens)) if "\ufffd" not in tokenizer.decode(tokens[:n])]
    cut = rng.choice(cuts)
    detokenizer = Detokenizer(tokenizer.decode, tokens[:cut])
    pieces = [detokenizer.add(token) for token in tokens[cut:]]
    assert detokenizer.flush() == ""
    assert tokenizer.decode(tokens[:cut]) + "".join(pieces) == tokenizer.decode(tokens)


@pytest.mark.parametrize("seed", range(100))
def test_stop_strings_cut_where_they_first_complete(seed):
    rng = random.Random(seed)
    stops = tuple("".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2))
    stop_filter, given, sent = StopFilter(stops), "", ""
    while len(given) < 20 and not stop_filter.stopped:
        given += (piece := "".join(rng.choices("abc", k=rng.randint(0, 3))))
        sent += stop_filter.add(piece)
        found = [given.index(stop) for stop in stops if stop in given]
        assert bool(stop_filter.stopped) == bool(found)
    assert sent + stop_filter.flush() == given[: min(found, default=None)]


def streamed(tokenizer, tokens):
    """Checks the text, and gives the most tokens that were decoded at once."""
    sizes = []
    prompt = tokenizer.encode("the")
    detokenizer = Detokenizer(lambda ids: sizes.append(len(ids)) or tokenizer.decode(ids), prompt)
    text = "".join(map(detokenizer.add, tokens)) + detokenizer.flush()
    assert tokenizer.decode(prompt) + text == tokenizer.decode(prompt + tokens)
    return max(sizes)


@pytest.mark.parametrize("count", range(200, 204))
def test_a_token_costs_the_same_however_long_no_character_ends(tokenizer, count):
    def plain(text):
        return tokenizer.encode(f"a{text}", False)[1:]

    first, *rest = plain("ꙮ")
    hidden = [min(tokenizer.special_tokens)] * count
    assert streamed(tokenizer, [first] * count + plain(" the")) < 40
    assert streamed(tokenizer, [first, *hidden, *rest, *hidden, *plain(" the")]) < 40
    assert streamed(tokenizer, plain("\ufffd" * count + "🙂 ꙮ")) < 40


def test_only_what_may_begin_a_stop_string_is_held_back():
    stop_filter = StopFilter(("cab", "b" * 1024, "abd", "ab!"))
    pieces = [stop_filter.add(piece) for piece in ("xa", "b", "c", "x", "b" * 1023, "x")]
    assert pieces == ["x", "", "ab", "cx", "", "b" * 1023 + "x"]
