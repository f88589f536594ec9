"""What the scheduler knows of a request."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import accumulate

from raysharded.kernels.interface import BLOCK_TOKENS
from raysharded.tokenization.images import PromptImage


@dataclass
class BlockTable:
    blocks: list[int] = field(default_factory=list)
    first: int = 0
    """How many leading blocks have fallen behind the window and been freed."""
    num_sent: int = 0
    """Up to this index, the stages have the same entries."""

    @property
    def stop(self) -> int:
        return self.first + len(self.blocks)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    cache_salt: bytes = b""
    """Stands for whatever decides the sequence's KV besides its tokens."""
    reads_prefix_cache: bool = True
    """Whether it may skip tokens whose blocks another sequence has filled."""
    images: tuple[PromptImage, ...] = ()
    """In the order of their tokens."""
    is_rollout: bool = field(default=False, init=False)
    """Whether a training run draws it. It then gives way to other requests."""
    has_twins: bool = field(default=False, init=False)
    """Whether it shares its prompt's KV with those of its salt, even without prefix caching."""
    prompt_length: int = field(init=False)
    row: int | None = field(default=None, init=False)
    """In the stages' request tables, while it runs."""
    block_table: BlockTable = field(default_factory=BlockTable, init=False)
    window_table: BlockTable = field(default_factory=BlockTable, init=False)
    num_computed_tokens: int = field(default=0, init=False)
    """Tokens in the steps sent so far. Drafts in flight count as accepted."""
    is_decoding: bool = field(default=False, init=False)
    """Whether the end of its prompt, or of its replay, has been scheduled."""
    last_step: int = field(default=-1, init=False)
    """The scheduler's count of the latest step that it was in; -1 for none since it got its row."""
    samples_sent: int = field(default=0, init=False)
    """Steps that sample for it."""
    samples_settled: int = field(default=0, init=False)
    """Those of them whose tokens it has."""
    num_hashed_blocks: int = field(default=0, init=False)
    """Leading blocks that the prefix cache has been told of."""
    epoch: int = field(default=0, init=False)
    """Rises when the sequence loses its blocks, which voids its steps in flight."""
    snapshots: set[int] = field(default_factory=set, init=False)
    """After how many blocks its recurrent state is to be saved."""
    num_shared_blocks: int = field(default=0, init=False)
    """Leading blocks that another prompt is known to have too, where that decides snapshots."""
    has_prefix_hit: bool = field(default=False, init=False)
    cached_tokens: int = field(default=0, init=False)
    """Of its prompt, that it never had to compute."""
    suspect: range = field(default=range(0), init=False)
    """Its tokens that were in the pipeline when a stage was lost. They are next run alone."""
    _hashes: list[bytes] = field(default_factory=list, init=False)
    _shifts: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def is_running(self) -> bool:
        return self.row is not None

    @property
    def pending(self) -> int:
        """Tokens that may go into a step with others'."""
        return (self.suspect.start if self.suspect else len(self.tokens)) - self.num_computed_tokens

    @property
    def first_turn_length(self) -> int:
        """If the prompt is a chat: the tokens of its first message, usually the system prompt."""
        return 0

    @property
    def tokens_left(self) -> int:
        """The most that it may still generate."""
        return 0

    @property
    def tokens_ahead(self) -> int:
        """The most that steps may sample for it before it has seen any of them."""
        return self.tokens_left

    @property
    def runs_ahead(self) -> bool:
        """Whether its next step may be scheduled before its last token is known."""
        return True

    @property
    def takes_drafts(self) -> bool:
        """Just after an image, the coordinator must know a token's position exactly."""
        return not self.images or len(self.tokens) > self.images[-1].stop + BLOCK_TOKENS

    @property
    def open_image(self) -> PromptImage | None:
        """The one of which only a part has been computed."""
        return self.image_across(self.num_computed_tokens) if self.images else None

    def prepare(self) -> None:
        """It has begun to run."""

    def release(self) -> None:
        """It no longer runs. Give up whatever a replay can make again."""

    def images_before(self, position: int) -> int:
        """How many have ended there."""
        return bisect_right(self.images, position, key=lambda image: image.stop)

    def images_in(self, start: int, stop: int) -> tuple[PromptImage, ...]:
        """Those with any of these tokens."""
        begun = bisect_left(self.images, stop, key=lambda image: image.start)
        return self.images[self.images_before(start) : begun]

    def image_across(self, position: int) -> PromptImage | None:
        """The one that a cut before that token would split."""
        return next(iter(self.images_in(position, position)), None)

    def position_shifts(self, side: int) -> list[int]:
        """Under M-RoPE: after none, one and more of its images. Each takes only as many positions
        as it has rows or columns, of `side` pixels."""
        if not self._shifts:
            each = (max(x.height, x.width) // side - x.length for x in self.images)
            self._shifts = [0, *accumulate(each)]
        return self._shifts

    def block_hashes(self, start: int, stop: int) -> list[bytes]:
        """Of those full blocks. The hash is a strong one, since users choose the tokens."""
        hashes = self._hashes
        for first in range(len(hashes) * BLOCK_TOKENS, stop * BLOCK_TOKENS, BLOCK_TOKENS):
            tokens = array("i", self.tokens[first : first + BLOCK_TOKENS]).tobytes()
            before = hashes[-1] if hashes else self.cache_salt
            digest = blake2b(tokens + before, digest_size=32).digest()
            for image in self.images and self.images_in(first, first + BLOCK_TOKENS):
                # With its own `person`, so that no choice of tokens and salt gives the same hash.
                content = digest + array("i", (image.start, image.length)).tobytes() + image.digest
                digest = blake2b(content, digest_size=32, person=b"image").digest()
            hashes.append(digest)
        return hashes[start:stop]
