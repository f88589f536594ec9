"""`raysharded serve`"""

import logging
from argparse import Namespace

from raysharded.cli.parser import options_from
from raysharded.config import ServeOptions


def run(arguments: Namespace) -> None:
    options = options_from(arguments, ServeOptions)
    logging.getLogger("raysharded").setLevel(options.log_level.upper())
    from raysharded.serving import runner

    runner.run(options)
