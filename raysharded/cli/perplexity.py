"""`raysharded perplexity`"""

from __future__ import annotations

import json
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict

from raysharded.bench import perplexity
from raysharded.cli.parser import chosen_adapter, options_from
from raysharded.config import LoadOptions
from raysharded.launch import Launcher
from raysharded.terminal import progress_bar
from raysharded.text_files import read_text


def run(arguments: Namespace) -> None:
    options = options_from(arguments, LoadOptions)
    options = options.model_copy(update={"vision": False, "speculate": 0})
    adapter = chosen_adapter(arguments, options)
    text = read_text(arguments.text, encoding=arguments.encoding)
    launcher = Launcher(options, default_quantize="none")
    context = launcher.need_context("--context", arguments.context, perplexity.WINDOW)
    windows = perplexity.cut_windows(launcher.preflight(), arguments.text, text, context)
    with closing(launcher.start()) as runtime, progress_bar("Scoring") as on_progress:
        result = perplexity.measure(runtime, windows, adapter, on_progress)
    if arguments.json:
        print(json.dumps(asdict(result)))
    else:
        print(f"Perplexity {result.perplexity:.4f} over {result.windows} x {context} tokens")
