"""What to call a model's formats in logs, plans and errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

from raysharded.checkpoint.formats.base import Format
from raysharded.checkpoint.formats.ggml import Ggml
from raysharded.kernels.encoding import E2M1, E4M3, MXFP4, Encoding
from raysharded.models.spec import ModelSpec

_MOST_NAMED = 3

T = TypeVar("T", bound=Hashable)


class _Packed(NamedTuple):
    name: str
    format: Format
    encoding: Encoding
    group_size: int
    """-1 if a row is one group."""
    num_weights: int


def usual_packing(spec: ModelSpec, formats: dict[str, Format]) -> tuple[int, int]:
    """The bits and the group size of most packed weights: 16 if dense, and -1 without groups."""
    packed = list(_packed_linears(spec, formats))
    # A tiny model's head may outweigh its layers, and says nothing about them.
    packed = [each for each in packed if each.name != spec.lm_head] or packed
    bits = next(iter(_by_share(packed, lambda each: each.encoding.bits)), 16)
    return bits, _usual_group([each for each in packed if each.encoding.bits == bits])


def describe(spec: ModelSpec, formats: dict[str, Format], title: str = "") -> str:
    """Such as "GGUF Q4_K and Q6_K". `title` stands for that of formats which are only declared."""
    if not (packed := list(_packed_linears(spec, formats))):
        return "unquantized"
    kinds = _by_share(packed, lambda x: x.format.kind if isinstance(x.format, Ggml) else "")
    if all(kinds):
        return f"GGUF {_listed(kinds)}"

    def title_of(each: _Packed) -> str:
        return _float_title(each.encoding) or title or each.format.title

    titles = _by_share(packed, title_of)
    return _listed([_detailed(x, [one for one in packed if title_of(one) == x]) for x in titles])


def _float_title(encoding: Encoding) -> str | None:
    if encoding.codebook == E2M1:
        return "MXFP4" if encoding == MXFP4 else "NVFP4"
    return "FP8" if encoding.codebook == E4M3 else None


def _detailed(title: str, packed: list[_Packed]) -> str:
    size = _usual_group(packed)
    if title in ("NVFP4", "FP8"):
        return f"FP8 in blocks of {size}" if title == "FP8" and size > 0 else title
    bits = _listed([f"{bits}-bit" for bits in _by_share(packed, lambda x: x.encoding.bits)])
    groups = f" in groups of {size}" if size > 0 else ""
    order = " with act-order" if any(each.format.order for each in packed) else ""
    return f"{title} {bits}{groups}{order}"


def _usual_group(packed: list[_Packed]) -> int:
    """A linear that is no wider than a group says nothing about the group size."""
    return next((size for size in _by_share(packed, lambda x: x.group_size) if size > 0), -1)


def _by_share(packed: list[_Packed], trait: Callable[[_Packed], T]) -> list[T]:
    """Its values, beginning with the one that most weights have."""
    shares: Counter[T] = Counter()
    for each in packed:
        shares[trait(each)] += each.num_weights
    return [value for value, _ in shares.most_common()]


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _packed_linears(spec: ModelSpec, formats: dict[str, Format]) -> Iterator[_Packed]:
    for linear in spec.linears():
        for one in [linear] if linear.names[0] in formats else linear.members():
            for name, outputs in zip(one.names, one.parts, strict=True):
                if encoding := formats[name].encoding:
                    size = encoding.group_size if encoding.group_size < one.inputs else -1
                    count = (one.num_experts or 1) * outputs * one.inputs
                    yield _Packed(name, formats[name], encoding, size, count)
