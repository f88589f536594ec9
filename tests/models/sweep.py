"""Compare a tiny random model of every causal-LM type in transformers with ours.

    python -m tests.models.sweep [TYPE ...]

Each type is compared in float32 over 1 and 3 stages, with chunked prefill and two requests in a
batch. The exit status is 1 if any is wrong, or if fewer than 80% match.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from raysharded import InputError, self_check
from raysharded.launch import Launcher
from raysharded.models.config import modernize
from raysharded.models.registry import describe
from raysharded.models.transformers import verified
from raysharded.models.transformers.support import is_encoder_or_half
from tests.models.tiny_models import model_types, tiny_model

MATCHING = ("paged", "per-request")


class Outcome(NamedTuple):
    path: str
    """One of `MATCHING`, or: refused, wrong, encoder, or skipped if transformers cannot run it."""
    detail: str = ""
    prefix_hit: bool = False
    stages: int = 0


def start(options):
    return Launcher(options).start(in_process=True, on_progress=lambda *_: None, self_check=False)


def compare(model_type):
    if is_encoder_or_half(model_type):
        try:
            describe(modernize({"model_type": model_type}), "config.json")
        except InputError:
            return Outcome("encoder")
        return Outcome("wrong", "an encoder was not refused")
    with tempfile.TemporaryDirectory() as folder:
        try:
            reference = tiny_model(model_type)
            with torch.no_grad():
                assert reference(input_ids=torch.arange(10, 58)[None]).logits.isfinite().all()
            reference.save_pretrained(folder)
        except Exception as error:
            return Outcome("skipped", repr(error))
        try:
            return compare_folder(folder, reference)
        except InputError as error:
            return Outcome("refused", str(error).removeprefix(f"{folder}/"))
        except Exception as error:
            return Outcome("wrong", repr(error))


def compare_folder(folder, reference):
    with closing(start(self_check.options_for(folder, 1))) as runtime:
        spec, errors = runtime.checkpoint.spec, [self_check.largest_error(runtime, reference)]
    stages = min(spec.max_stages, 3)
    with closing(start(self_check.options_for(folder, stages))) as runtime:
        # The second round takes its prompts from the prefix cache, if there is one.
        errors += [self_check.largest_error(runtime, reference) for _ in range(2)]
        prefix_hit = runtime.engine.scheduler.cached_tokens > 0
    structure = spec.model.structure
    path = MATCHING[not structure.is_paged] if max(errors) <= self_check.TOLERANCE else "wrong"
    why = structure.why_not_paged or structure.why_no_graphs or ""
    return Outcome(path, f"{max(errors):.0e} {why}", prefix_hit, stages)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=model_types())
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    outcomes = {}
    for kind in parser.parse_args().types:
        began = time.monotonic()
        outcomes[kind] = path, detail, prefix_hit, stages = compare(kind)
        notes = f"{stages} stages{', prefix hit' * prefix_hit}; " * bool(stages)
        seconds = time.monotonic() - began
        print(f"{kind:28} {path:11} {seconds:4.1f} s  {notes}{detail:.330}", flush=True)

    shares = []
    for title, is_causal in (("causal-LM", True), ("other multimodal", False)):
        own = (
            kind for kind in outcomes if (kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) == is_causal
        )
        if counts := Counter(outcomes[kind].path for kind in own):
            counted = counts.total() - counts["encoder"] - counts["skipped"]
            shares.append(sum(counts[path] for path in MATCHING) / max(counted, 1))
            print(f"{title} types: {dict(counts)}; {shares[-1]:.1%} of {counted} match.")
    passed = {kind for kind, outcome in outcomes.items() if outcome.path in MATCHING}
    if differing := passed ^ (verified.TYPES & outcomes.keys()):
        print(f"verified.py differs in: {' '.join(sorted(differing))}")
    sys.exit(any(outcome.path == "wrong" for outcome in outcomes.values()) or shares[0] < 0.8)


if __name__ == "__main__":
    main()
