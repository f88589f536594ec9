"""Every family gives the tokens and logits that the release gave."""

import json

import pytest
import torch

from tests.release import golden


@pytest.mark.parametrize("form", golden.FORMS)
@pytest.mark.parametrize("family", golden.CONFIGS)
def test_tokens_and_logits(family, form, tmp_path):
    if form == "nf4":
        pytest.importorskip("bitsandbytes")
    stored = json.loads(golden.FILE.read_text())[f"{family} {form}"]
    tokens, logits = golden.outputs(golden.save(family, tmp_path), form)
    assert tokens == stored["tokens"]
    assert (logits - torch.tensor(stored["logits"])).abs().max() < golden.TOLERANCE
