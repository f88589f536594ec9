"""The masks that come from the workers are those of llguidance called directly."""

import queue
import random
import threading

import psutil
import pytest
from llguidance import LLMatcher, LLTokenizer

from raysharded import InputError, RayShardedError
from raysharded.engine.grammar import Grammars, grammar_of, json_rule
from raysharded.engine.matchers import MASK_SLOTS, Mask, MaskDecoder, MaskEncoder
from tests.chat.dialects import byte_tokenizer
from tests.support import alive, wait_until
from tests.test_isolation import evaluate

pytestmark = pytest.mark.timeout(60)

TOKENIZER = byte_tokenizer(["<end>"])
END = TOKENIZER.added_tokens["<end>"]
VOCABULARY = 128_000
PROMPT = [7, 8]
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
LETTERS = "start: /[a-z]+/"
# After "ax" was tried and rolled back, llguidance 1.9 gives its mask for "cx" too.
BRANCHES = 'start: ("a" /[x-z]+/ "b" | "c" /[x-z]+/ "d")+'
MANY_MASKS = f'start: ("{bytes(range(35, 92)).decode()}")+'


@pytest.fixture(scope="module")
def grammars():
    grammars = Grammars(TOKENIZER, VOCABULARY, frozenset([END]))
    yield grammars
    grammars.close()


@pytest.fixture(scope="module")
def reference():
    tokenizer = LLTokenizer(TOKENIZER.as_json(), VOCABULARY, [END])

    def mask_after(lark, tokens):
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark))
        assert matcher.consume_tokens(tokens)
        return Mask(matcher.compute_bitmask(), matcher.is_stopped(), matcher.is_accepting())

    return mask_after


class Lark(str):
    def grammar(self, compiler):
        return str(self)


def ask(matcher, answer, drafts=()):
    """A queue that will get the masks."""
    replies, caller = queue.SimpleQueue(), threading.current_thread()

    def on_masks(masks):
        replies.put("on the caller's thread" if threading.current_thread() is caller else masks)

    matcher.advance([*PROMPT, *answer[:-1]], len(PROMPT), answer[-1], drafts, on_masks)
    return replies


def allowed(mask):
    bits = int.from_bytes(mask.allowed, "little")
    return [token for token in range(TOKENIZER.size) if bits >> token & 1]


def process_of_latest(grammars):
    worker = grammars._workers._idle[-1].worker
    return psutil.Process(worker.call(evaluate, "os.getpid()", seconds=30))


@pytest.mark.parametrize("lark", [grammar_of(json_rule(RECORD)), BRANCHES, MANY_MASKS])
def test_masks_after_drafts_that_are_partly_accepted(grammars, reference, lark):
    rng, first, counts = random.Random(0), grammars.matcher(Lark(lark)), set()
    for matcher in (first, first.copy(), first.copy()):
        answer = [rng.choice(allowed(matcher.first_mask))]
        while len(answer) < 70 and answer[-1] != END:
            expected, drafts = [reference(lark, answer)], []
            while len(drafts) < 3:
                choices = allowed(expected[-1])
                drafts.append(rng.choice(choices) if rng.random() < 0.8 else rng.randrange(256))
                if drafts[-1] == END or drafts[-1] not in choices:
                    drafts.append(choices[0])
                    break
                expected.append(reference(lark, answer + drafts))
            assert ask(matcher, answer, drafts).get() == expected
            counts.add(len(expected))
            accepted = rng.randrange(len(expected))
            answer += [*drafts[:accepted], rng.choice(allowed(expected[accepted]))]
            if rng.random() < 0.05:
                matcher.release()
        matcher.release()
    assert counts == {1, 2, 3, 4}


def test_rejected_drafts_leave_no_trace(grammars, reference):
    matcher = grammars.matcher(Lark(BRANCHES))
    assert len(ask(matcher, b"axb", b"ax").get()) == 3
    assert ask(matcher, b"axbcx").get() == [reference(BRANCHES, list(b"axbcx"))]
    matcher.release()


@pytest.mark.parametrize(
    ("lark", "drafts", "count"),
    [
        (LETTERS, [*b"b", END, *b"c"], 2),
        (LETTERS, b"b1c", 2),
        (LETTERS, [2 * VOCABULARY], 1),
        ('start: "abc"', b"bcc", 3),
        (MANY_MASKS.replace("#", "a"), range(36, 92), 57),
    ],
)
def test_where_drafts_stop(grammars, reference, lark, drafts, count):
    matcher = grammars.matcher(Lark(lark))
    expected = [reference(lark, [*b"a", *drafts[:length]]) for length in range(count)]
    assert ask(matcher, b"a", drafts).get() == expected
    matcher.release()


def test_a_repeated_mask_is_the_same_object_also_for_the_next_request(grammars):
    masks = []
    for _ in range(2):
        matcher = grammars.matcher(Lark(LETTERS))
        masks += ask(matcher, b"a", b"b").get() + ask(matcher, b"abc").get()
        matcher.release()
    assert len(masks) == 6 and all(mask is masks[0] for mask in masks)


def test_only_the_latest_masks_are_remembered():
    encoder, decoder = MaskEncoder(), MaskDecoder()
    frequent = Mask(b"often", False, True)
    kept = decoder.decode(encoder.encode(frequent))
    for number in [*range(2 * MASK_SLOTS)] * 2:
        mask = Mask(bytes([number]), False, False)
        assert decoder.decode(encoder.encode(mask)) == mask
        assert decoder.decode(encoder.encode(frequent)) is kept
    assert len(encoder._slots) == len(decoder._masks) == MASK_SLOTS


def test_a_forbidden_token_fails_only_its_own_answer(grammars, reference):
    wrong = grammars.matcher(Lark(LETTERS))
    right = wrong.copy()
    failed, masks = ask(wrong, b"1"), ask(right, b"a")
    assert isinstance(failed.get(), InputError)
    assert masks.get() == [reference(LETTERS, list(b"a"))]
    wrong.release()
    right.release()


def test_requests_with_one_grammar_each_prepare_a_worker_that_is_used_again(grammars, reference):
    lark, idle = "start: /[a-y]+/", grammars._workers._idle
    used = []
    for _ in range(2):
        matchers = [grammars.matcher(Lark(lark)) for _ in range(4)]
        for matcher in matchers:
            matcher.prepare()
        assert lark not in [compiled.lark for compiled in idle]
        for matcher in matchers:
            assert ask(matcher, b"a").get() == [reference(lark, list(b"a"))]
            matcher.release()
        used.append({compiled.worker for compiled in idle if compiled.lark == lark})
    assert len(used[0]) == 4 and used[0] == used[1]


def test_a_released_answer_is_forgotten_by_its_worker(grammars):
    matcher = grammars.matcher(Lark("start: /[a-x]+/"))
    for _ in range(3):
        ask(matcher, b"a").get()
        matcher.release()
    worker = grammars._workers._idle[-1].worker
    assert worker.call(evaluate, "len(state._answers)", seconds=30) == 1


def test_releasing_ends_the_work_under_way_and_the_answer_can_go_on(grammars, reference):
    lark = "start: /[a-w]+/"
    matcher, process = grammars.matcher(Lark(lark)), process_of_latest(grammars)
    process.suspend()
    abandoned = ask(matcher, b"a")
    matcher.release()
    assert ask(matcher, b"ab").get() == [reference(lark, list(b"ab"))]
    assert isinstance(abandoned.get(), RayShardedError)
    wait_until(lambda: not alive([process]))
    matcher.release()


def test_advancing_neither_waits_for_the_fork_server_nor_raises_once_it_is_closed():
    grammars = Grammars(TOKENIZER, VOCABULARY, frozenset([END]))
    *matchers, late = [grammars.matcher(Lark(LETTERS)) for _ in range(4)]
    with grammars._workers._server._lock:
        replies = [ask(matcher, b"a") for matcher in matchers]
    assert [len(each.get()) for each in replies] == [1, 1, 1]
    grammars.close()
    late.prepare()
    assert "closed" in str(ask(late, b"a").get())
    assert isinstance(ask(matchers[0], b"ab").get(), RayShardedError)
