"""A task to learn from rewards: find the number that is asked for. See docs/rewards.md.

Run as a script, it prints the dataset.
"""

import json
import random
import re

THINGS = ("apples", "books", "coins", "cups", "eggs", "hats", "keys", "pens", "shells", "stamps")


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[bool]:
    """Whether the first number in the reply is the right one."""
    numbers = (re.findall(r"\d+", messages[0]["content"]) for messages in completions)
    return [found[:1] == [right] for found, right in zip(numbers, answer, strict=True)]


if __name__ == "__main__":
    chance = random.Random(0)
    for _ in range(500):
        counts = dict(zip(chance.sample(THINGS, 2), chance.sample(range(10, 100), 2), strict=True))
        listed = " and ".join(f"{count} {thing}" for thing, count in counts.items())
        asked = chance.choice([*counts])
        prompt = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"I have {listed}. How many {asked} do I have?"},
        ]
        print(json.dumps({"prompt": prompt, "answer": str(counts[asked])}))
