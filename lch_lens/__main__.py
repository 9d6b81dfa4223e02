"""`python -m lch_lens`, which is also how `torchrun -m` and `accelerate launch -m` start the command."""

import sys

from lch_lens.cli import main

if __name__ == "__main__":
    sys.exit(main())
