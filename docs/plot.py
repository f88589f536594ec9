"""Draw decode.svg from `raysharded bench --json`. It needs matplotlib.

raysharded bench --config configs/llama-3-8b.yaml --json | python docs/plot.py
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

rows = [row for row in json.load(sys.stdin)["rows"] if row["case"] == "decode"]
batches = sorted({row["batch"] for row in rows})
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "decode", "font.size": 9}
figure, panels = plt.subplots(1, len(batches), figsize=(10, 2.3), sharey=True, layout="constrained")
for panel, batch in zip(panels, batches, strict=True):
    ours, *peers = own = [row for row in rows if row["batch"] == batch]
    speeds = [row["tokens_per_second"] for row in own]
    colours = ["tab:blue"] + ["silver"] * len(peers)
    bars = panel.barh([row["system"] for row in own], speeds, color=colours)
    panel.bar_label(bars, [f"{speed:,.0f}" for speed in speeds], padding=3)
    floor = ours["tokens_per_second"] / ours["floor_share"]
    panel.axvline(floor, color="black", linestyle="--", linewidth=1)
    panel.text(0.98 * floor, len(peers), "floor", ha="right", va="center")
    panel.set(title=f"batch {batch}", xlabel="tokens/s", ylim=(len(own) - 0.4, -0.6))
    panel.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_name("decode.svg"), metadata={"Date": None, "Creator": None})
