"""With this folder on PYTHONPATH, no process imports torch_npu merely because it is installed."""

import sys

sys.modules["torch_npu"] = None
