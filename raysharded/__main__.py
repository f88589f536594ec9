import sys

from raysharded.cli import main

sys.exit(main())
