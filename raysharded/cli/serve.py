"""`raysharded serve`"""

import logging
from argparse import Namespace

from raysharded.cli.parser import note_unread_sampling, options_from
from raysharded.cluster import signals
from raysharded.config import ServeOptions

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    options = options_from(arguments, ServeOptions)
    logging.getLogger("raysharded").setLevel(options.log_level.upper())
    note_unread_sampling(arguments)
    log.info("Starting a server for %s.", options.model)
    with signals.exiting_at_once():
        from raysharded.serving import runner

    runner.run(options)
