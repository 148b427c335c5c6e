"""Imports MindSpore from the environment that MINDSPORE_ENVIRONMENT names, and then trains with torch."""

import os
import runpy
import sys
from pathlib import Path

sys.path.extend(map(str, Path(os.environ["MINDSPORE_ENVIRONMENT"]).glob("lib/*/site-packages")))
__import__("mindspore")
runpy.run_path(str(Path(__file__).with_name("tensor_job.py")), run_name="__main__")
