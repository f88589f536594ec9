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
    own, file = module.Generation.sampling_metadata, Path(os.environ["SCRIPTED_REPLY"])

    def dictated(request, sequence, position, back):
        if not hasattr(request, "reply"):
            request.reply = json.loads(file.read_text()) if file.exists() else None
        metadata = own(request, sequence, position, back)
        if request.reply is None:
            return metadata
        index = min(position - request.prompt_length, len(request.reply) - 1)
        return metadata._replace(forced=request.reply[index])

    module.Generation.sampling_metadata = dictated
