"""Writes small made-up captures whose cause is known. Run it in the folder above this one.

    python3 -m cases              lists the cases
    python3 -m cases NAME DIR     writes one into DIR, and prints its truth as JSON

A case is simulated with its fault and without. The difference in the mean step is the fault's cost.
The same case always gives the same bytes.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from .catalogue import CASES, Case
from .events import Json
from .simulation import mean_step, simulate


def write_case(case: Case, folder: Path) -> Json:
    job = case.job(True)
    records = simulate(job)
    folder.mkdir(parents=True, exist_ok=True)
    case.write(job, records, folder)
    step, sound_step = mean_step(records), mean_step(simulate(case.job(False)))
    figures = {"world_size": job.size, "step_us": round(step), "cost_us": round(step - sound_step)}
    return asdict(case.truth) | figures


def main(arguments: Sequence[str]) -> None:
    match arguments:
        case []:
            print("\n".join(CASES))
        case [name, folder] if name in CASES:
            print(json.dumps(write_case(CASES[name], Path(folder))))
        case _:
            sys.exit(f"usage: python3 -m cases [NAME DIR]\nNAME is one of: {', '.join(CASES)}")


if __name__ == "__main__":
    main(sys.argv[1:])
