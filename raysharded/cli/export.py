"""`raysharded export`"""

from __future__ import annotations

import json
import os
from argparse import Namespace
from pathlib import Path

from raysharded.cli.parser import chosen_adapter, options_from
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.export.command import export
from raysharded.terminal import progress_bar


def run(arguments: Namespace) -> None:
    options = options_from(arguments, LoadOptions)
    if len(options.adapter) > 1 and arguments.use_adapter is None:
        raise InputError("One adapter is exported at a time. Choose it with --use-adapter.")
    if (name := chosen_adapter(arguments, options)) is None:
        raise InputError("Name the adapter to export with --adapter.")
    output = Path(os.path.normpath(Path(arguments.output).expanduser().absolute()))
    with progress_bar("Writing MiB") as on_progress:
        result = export(options, options.adapter[name], output, arguments.format, on_progress)
    print(json.dumps({"output": str(result)}) if arguments.json else result)
