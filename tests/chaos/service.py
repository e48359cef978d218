"""The space service, in a hurry: it clears up after dead clients in seconds, not in ten minutes."""

import sys
from functools import partial

from tuplegrid.cli import main
from tuplegrid_space.service import keeper

if __name__ == "__main__":
    keeper.Sweeper = partial(keeper.Sweeper, grace=15)
    keeper._SWEEP_SECONDS = 3
    sys.argv[1:] = ["server", "--external"]
    main()
