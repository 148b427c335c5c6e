"""Prints as JSON what others' readers find: `tensorboard DIR`, `sqlite FILE QUERY` or `http URL`."""

import json
import math
import sqlite3
import sys
import urllib.request
from importlib import import_module


def number(value: float) -> object:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else str(value)


def tensorboard(directory: str) -> object:
    """By run and tag, each point's step and value."""
    events = import_module("tensorboard.backend.event_processing.event_multiplexer").EventMultiplexer()
    events.AddRunsFromDirectory(directory).Reload()
    return {
        run: {tag: [[point.step, number(point.value)] for point in events.Scalars(run, tag)] for tag in tags["scalars"]}
        for run, tags in events.Runs().items()
    }


def sqlite(path: str, query: str) -> object:
    return sqlite3.connect(path).execute(query).fetchall()


def http(url: str) -> object:
    try:
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10))
    except OSError:
        return None


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
