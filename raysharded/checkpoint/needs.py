"""Which of a checkpoint's tensors a stage loads."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from raysharded.models.spec import ModelSpec


def dense_tensors(
    spec: ModelSpec, layers: range, stored: Collection[str]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of everything but the linears' matrices."""
    family, own = spec.family, [spec.layer_specs[index] for index in layers]
    if layers.start == 0:
        yield spec.embedding, (spec.vocabulary, spec.hidden)
    norms = [f"{layer.prefix}.{name}" for layer in own for name in family.norms]
    if layers.stop == spec.layers:
        norms.append(family.final_norm)
    for norm in norms:
        yield from ((name, (spec.hidden,)) for name in spec.norm_tensors(norm))
    for layer in own:
        yield from ((f"{layer.prefix}.{n}.weight", (spec.head_dim,)) for n in family.head_norms)
        if layer.activation_scales in stored and not layer.router:
            yield layer.activation_scales, (spec.intermediate,)
    for linear in (linear for layer in own for linear in layer.linears if linear.bias):
        parts = zip(linear.names, linear.parts, strict=True)
        yield from ((f"{name}.bias", (outputs,)) for name, outputs in parts)


def stage_tensors(spec: ModelSpec, layers: range, stored: Collection[str]) -> set[str]:
    """`stored` has the names that the survey gave."""
    linears = {name for i in layers for each in spec.layer_specs[i].linears for name in each.names}
    # A stage that holds the embedding uses it as its tied head.
    if layers.stop == spec.layers and not (spec.tied and layers.start == 0):
        linears.add(spec.family.head)
    matrices = {name for name in stored if _owner(name) in linears and not name.endswith(".bias")}
    return matrices | {name for name, _ in dense_tensors(spec, layers, stored)}


def _owner(tensor: str) -> str:
    """bitsandbytes names its tables as parts of the weight."""
    module, found, _ = tensor.partition(".weight.")
    return module if found else tensor.rpartition(".")[0]
