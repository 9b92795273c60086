"""The request loop of a peer process, which runs in its own Python environment.

Each request is a JSON line [FUNCTION, *ARGUMENTS], and each response is a JSON line.
"""

import argparse
import json
import sys
import timeit
from collections.abc import Callable


def build_parser() -> argparse.ArgumentParser:
    """Return a parser of the arguments that every peer receives."""
    parser = argparse.ArgumentParser()
    parser.add_argument("name", help="The algorithm.")
    parser.add_argument("--device", required=True, help="A PyTorch device, such as cuda:0.")
    return parser


def time_per_call(call: Callable[[], object], count: int) -> float:
    return timeit.timeit(call, number=count) / count


def serve_requests(peer: object) -> None:
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, function)(*arguments)), file=sys.__stdout__, flush=True)
