"""`raysharded serve`"""

from argparse import Namespace

from raysharded.cli.parser import options_from
from raysharded.config import ServeOptions


def run(arguments: Namespace) -> None:
    options = options_from(arguments, ServeOptions)
    from raysharded.serving import runner

    runner.run(options)
