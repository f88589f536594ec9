"""Time the tokenizing of a large dataset, whose text comes from Python's own manual.

python -m tests.training.tokenizing_speed MODEL [--rows N]
"""

import argparse
import random
import time
from dataclasses import replace
from pydoc_data.topics import topics

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.config import LoadOptions, TrainOptions
from raysharded.training.examples import Encoder
from raysharded.training.files import numbered
from raysharded.training.parallel import encode_rows
from raysharded.training.rows import check_rows


def instructions(count):
    words, chance = " ".join(topics.values()).split(), random.Random(0)

    def text(length):
        start = chance.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    rows = (
        {"instruction": text(12), "input": text(n % 2 * 6), "output": text(45)}
        for n in range(count)
    )
    return check_rows(numbered(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=500_000)
    arguments = parser.parse_args()
    reader = Checkpoint(LoadOptions(model=arguments.model)).prompts(2048)
    rows = instructions(arguments.rows)
    for template in ("alpaca-lora", "chat"):
        used = replace(reader, format=replace(reader.format, instructions=template))
        began = time.perf_counter()
        examples = encode_rows(Encoder(used, TrainOptions()), rows).examples
        tokens = sum(len(example.tokens) for example in examples)
        print(f"{template}: {time.perf_counter() - began:.1f} s for {tokens:,} tokens", flush=True)


if __name__ == "__main__":
    main()
