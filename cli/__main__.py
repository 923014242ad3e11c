"""`python -m rwkv7.cli`."""

import sys

from . import main

sys.exit(main())
