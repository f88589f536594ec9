"""Open damaged GGUF files under a cap on memory and time. Each must open, or raise InputError.

python -m tests.checkpoint.fuzz_gguf --rounds 20000 --seed 1 [FILE.gguf ...]
"""

import argparse
import faulthandler
import json
import logging
import random
import re
import resource
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.gguf.header import read_header
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from tests.checkpoint.tiny_gguf import write_llama

MORE_MEMORY = 2**30
SECONDS = 20
NUMBERS = [0, 1, 2, 3, 7, 8, 9, 32, 255, 4096, 2**16, 2**20, 2**31, 2**32 - 1]
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.merges": ["t h", "th e", "a E"],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.ggml.add_bos_token": True,
    "general.sampling.temp": 0.7,
    "general.sampling.top_k": 20,
}


def damage(header, fields, chance):
    """Mostly just after a name, where the types, counts and sizes are."""
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        place = chance.choice(fields) + chance.choice([-1, 0, 4, 4, 4, 8, 12, 16, 20, 24])
        place = chance.randrange(len(header)) if chance.random() < 0.2 else place
        value = chance.choice(
            [
                struct.pack("<I", chance.choice(NUMBERS)),
                struct.pack("<Q", chance.choice(NUMBERS) << chance.choice([0, 32])),
                struct.pack("<f", chance.choice([-1, 1e-40, 1e38, float("inf"), float("nan")])),
                chance.randbytes(chance.choice([1, 1, 4])),
            ]
        )
        header[place : place + len(value)] = value[: max(len(header) - place, 0)]
    return header


def use(path):
    checkpoint = Checkpoint(LoadOptions(model=path))
    reader = checkpoint.prompts(256)
    if reader.can_chat:
        reader.read([{"role": "user", "content": "the </s> é"}])
    reader.need_tokenizer().decode(reader.read("a the <s>"))
    return checkpoint.sampling_defaults


def main(folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    own = [write_llama(folder / "spm.gguf"), write_llama(folder / "bpe.gguf", BYTE_LEVEL)]
    samples = []
    for index, file in enumerate([*own, *arguments.files]):
        use(file)  # Imports come before the cap.
        content, header = file.read_bytes(), read_header(file)
        (copy := folder / f"{index}.gguf").write_bytes(content)
        start = content[: min(tensor.offset for tensor in header.tensors.values())]
        # As many draws among the keys as among the tensors.
        keys = [start.index(key.encode()) + len(key) for key in header.metadata]
        tensors = [found.end() for found in re.finditer(rb"\.weight", start)]
        samples += (copy, start, [4, *keys]), (copy, start, tensors)
    logging.disable()
    limit = psutil.Process().memory_info().vms + MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    counts, slowest = Counter(), 0
    for number in range(arguments.rounds):
        chance = random.Random(f"{arguments.seed}/{number}")
        path, start, fields = chance.choice(samples)
        with path.open("r+b") as file:
            file.write(damage(bytearray(start), fields, chance))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        began = time.process_time()
        try:
            use(path)
            counts["opened"] += 1
        except InputError:
            counts["refused"] += 1
        except BaseException:
            print(f"Round {number} of seed {arguments.seed}", file=sys.stderr)
            raise
        slowest = max(slowest, time.process_time() - began)
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps({**counts, "slowest_seconds": round(slowest, 2)}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
