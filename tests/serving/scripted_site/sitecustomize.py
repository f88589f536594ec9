"""With this folder on PYTHONPATH, a server's model answers what a file dictates.

The file that SCRIPTED_REPLY names holds the next answer's tokens. While it is absent, the model
answers by itself.
"""

import json
import os
from pathlib import Path

import wrapt


@wrapt.when_imported("raysharded.engine.request")
def dictate(module):
    file = Path(os.environ["SCRIPTED_REPLY"])

    def dictated(request, positions):
        if not hasattr(request, "reply"):
            request.reply = json.loads(file.read_text()) if file.exists() else None
        if request.reply is None:
            return {}
        last, start = len(request.reply) - 1, request.prompt_length
        return {position: request.reply[min(position - start, last)] for position in positions}

    module.Generation.forced_tokens = dictated
