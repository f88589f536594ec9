"""The settings in one form for all writers, and what their parsers share."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

from raysharded.checkpoint.formats.schemes import Rules, Scheme
from raysharded.kernels.encoding import Encoding

# Quantizers pass over these unless they are named.
_TABLES_AND_ROUTERS = re.compile(r"embed(?!_out)|(^|\.)(w[tp]e|gate|router)$")
ANY_HEAD = r"(.*\.)?(lm_head|embed_out)$"
# Whoever runs the weights must apply these too.
_ADDITIONS = (
    *("rotation", "adapter"),  # GPTQModel
    *("rotation_config", "spinquant_config", "hadamard_config"),  # AutoRound
    *("transform_config", "moe_sparsity_config"),  # compressed-tensors
)


class Settings(NamedTuple):
    """The first four fields are the scheme of most linears."""

    method: str | None = None
    """`gptq`, `early gptq`, `awq`, `compressed-tensors`, `fp8`, `nvfp4`, `mxfp4`, or for
    bitsandbytes `nf4`, `fp4` or `int8`."""
    bits: int = 4
    group_size: int | None = None
    """-1 means one group per row."""
    block_rows: int = 1
    rules: Rules = Rules()
    """For the linears that have another scheme, or none."""
    act_order: bool = False
    gptq_version: int | None = None
    asymmetric: bool = False
    """Whether every linear of integers must have zero points."""
    where: str = ""
    """The files that say so."""
    symmetric: bool = False
    """GPTQ's `sym`, for the model or for any of its linears."""
    gptqmodel: tuple[int, ...] | None = None
    """The release of GPTQModel that wrote the weights, if one did."""
    rounds_activations: bool = False
    """Whether the quantizer meant activations or the KV cache to be quantized too."""

    @property
    def usual(self) -> Scheme:
        return Scheme(self.method or "", self.bits, self.group_size or -1, self.block_rows)

    @property
    def schemes(self) -> frozenset[Scheme]:
        return self.rules.schemes | {self.usual}

    def scheme_for(self, linear: str) -> Scheme | None:
        """None if it is dense. The name may be a table's, or have `{}` for any expert."""
        is_spared = _TABLES_AND_ROUTERS.search(linear) or re.match(ANY_HEAD, linear)
        default = self.usual if self.method and not is_spared else None
        return self.rules.find(linear.format(0), default)

    def encoding_for(self, linear: str, inputs: int) -> Encoding | None:
        """For when the tensors are not read. It does not hold for bitsandbytes."""
        scheme = self.scheme_for(linear)
        return scheme.encoding(inputs) if scheme else None


class UnsupportedError(Exception):
    def __init__(self, name: str, value: object) -> None:
        super().__init__(f"{name} {value!r:.80}")


def refuse_additions(stated: dict[str, Any]) -> None:
    for name in _ADDITIONS:
        if stated.get(name):
            raise UnsupportedError(name, stated[name])


def not_converted(stated: dict[str, Any]) -> Rules:
    """The modules that stay dense. A key is a part of a name, or a regular expression for one."""
    rules = Rules()
    for key in stated.get("modules_to_not_convert") or stated.get("ignored_layers") or ():
        if re.fullmatch(r"[\w.]+\.\d+\.[\w.]+", key):  # There may be thousands of whole names.
            rules.add_module(key, None)
        else:
            rules.add_pattern(rf"(.*\.)?({key.strip('*.')})(\.|$)", None)
    return rules


def block_size(size: Any) -> tuple[int, int]:
    """From the stated [outputs, inputs] to a scheme's `group_size` and `block_rows`."""
    rows, inputs = map(int, size)
    if min(rows, inputs) < 1:
        raise ValueError(f"the block size is {size}")
    return inputs, rows


def with_commonest(rules: Rules, schemes: list[Scheme]) -> Settings:
    """For rules that name every quantized linear: all others are dense."""
    if not schemes:
        return Settings()
    rules.add_pattern("", None)
    return Settings(*Counter(schemes).most_common(1)[0][0], rules)
