"""Prints C for the functions that the installed torch_npu needs and the stand-in does not define by hand.

The names come from the wheel at build time. Generated imports do nothing; generated operators launch one kernel.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

CANN_NAME = re.compile(r"acl|rt[A-Zs]|Hccl|Msprof")
FIRST_PHASE = re.compile(rb"\0aclnn(\w+)GetWorkspaceSize(?=\0)")


def wheel_libraries() -> Path:
    """Finds torch_npu without importing it, which would need the libraries that are being built."""
    spec = importlib.util.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no torch_npu; set PYTHON to an interpreter that has")
    return Path(spec.origin).parent / "lib"


def symbols(path: Path, selection: str) -> set[str]:
    table = "--extern-only" if path.suffix == ".o" else "--dynamic"
    listing = subprocess.run(["nm", table, selection, path], check=True, capture_output=True, text=True).stdout
    return {line.split()[-1] for line in listing.splitlines()}


def empty_function(name: str) -> str:
    return f"EXPORT int {name}(void) {{ return 0; }}"


def imports(defined: set[str]) -> list[str]:
    needed: set[str] = set()
    for library in wheel_libraries().glob("*.so"):
        needed |= symbols(library, "--undefined-only")
    return [empty_function(name) for name in sorted(needed - defined) if CANN_NAME.match(name)]


def operators(defined: set[str]) -> list[str]:
    contents = (wheel_libraries() / "libtorch_npu.so").read_bytes()
    lines = []
    for operation in sorted({name.decode() for name in FIRST_PHASE.findall(contents)}):
        first_phase = f"aclnn{operation}GetWorkspaceSize"
        if first_phase not in defined:
            lines.append(empty_function(first_phase))
        if f"aclnn{operation}" not in defined:
            lines.append(f"DEFINE_OPERATOR({operation})")
    return lines


def main() -> None:
    generators = {"imports": imports, "operators": operators}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=generators)
    parser.add_argument("written_by_hand", nargs="+", type=Path, help="libraries and objects of the stand-in")
    arguments = parser.parse_args()
    defined = {name for path in arguments.written_by_hand for name in symbols(path, "--defined-only")}
    header = "common/support.h" if arguments.kind == "imports" else "abi/operators.h"
    print(f'#include "{header}"', *generators[arguments.kind](defined), sep="\n")


if __name__ == "__main__":
    main()
