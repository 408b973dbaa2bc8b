"""`make soak`: a seeded campaign of faults on real processes. Needs root.

It runs in a network and a mount namespace of its own, so it can reach nothing else.
"""

import argparse
import os
import signal
import sys

from tests.soak.campaign import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--faults", type=int, default=1000)
parser.add_argument("--tasks", type=int, default=100_000)
parser.add_argument(
    "--starts", type=int, default=500, help="starts to time with a flood alone, and with no fault"
)
parser.add_argument("--plant", action="store_true", help="damage the cell, to try the checker")
parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
options = parser.parse_args()

if not options.inside:
    again = sys.executable, "-m", "tests.soak", "--inside", *sys.argv[1:]
    os.execvp("unshare", ["unshare", "--net", "--mount", *again])
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it cleans up
violations = run(options.seed, options.faults, options.tasks, options.starts, options.plant)
print("\n".join(violations) or "No violations.")
sys.exit(bool(violations))
