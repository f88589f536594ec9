"""A task to learn from rewards: name the larger of two numbers. See docs/rewards.md.

Run as a script, it prints the dataset.
"""

import json
import random
import re
from itertools import combinations


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[bool]:
    """Whether the first number in the reply is the right one."""
    numbers = (re.findall(r"\d+", messages[0]["content"]) for messages in completions)
    return [found[:1] == [right] for found, right in zip(numbers, answer, strict=True)]


if __name__ == "__main__":
    chance = random.Random(0)
    for pair in chance.sample(list(combinations(range(10, 100), 2)), 1000):
        first, second = chance.sample(pair, 2)
        prompt = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Which is larger, {first} or {second}?"},
        ]
        print(json.dumps({"prompt": prompt, "answer": str(max(pair))}))
