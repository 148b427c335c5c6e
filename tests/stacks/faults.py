"""What the jobs of the real stacks share: faults that are switched on from outside, their log, and a tiny Llama.

The file `faults` in the working directory holds `KIND RANK [VALUE]`, and is read at the start of each step:
  nan 1        the chosen layer's output is NaN on rank 1
  gradnan 1    the gradient that leaves the chosen layer is NaN
  spike 1      that gradient is a thousand times as large
  slow 1 0.2   the chosen layer sleeps for 0.2 s
  stuck 1      the chosen layer blocks until the file is gone
  loader 1 0.2 each step waits 0.2 s for a data loader
  garbage 1    each step collects among a million objects
  leak 1 4     each step keeps 4 MiB on the device of the chosen layer
With `once` as its value, a fault lasts for one step.

Each step prints `step N rank R loss L end TIME`, counted from 0. STEPS ends the job after so many.
"""

import gc
import os
import sys
import time
from pathlib import Path

import torch

RANK = int(os.environ.get("RANK", "0"))
FILE = Path("faults")
state = {"kind": None, "value": ""}
kept = []
torch.set_num_threads(1)
if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0":
    # The stacks would import it, because it is installed.
    sys.modules["torch_npu"] = None


def say(text):
    sys.stdout.write(f"{text}\n")
    sys.stdout.flush()


class SlowSamples(torch.utils.data.IterableDataset):
    def __iter__(self):
        time.sleep(float(state["value"]))
        yield 0


def begin_step(step):
    try:
        words = FILE.read_text().split()
    except FileNotFoundError:
        words = []
    kind, _, value, *_ = [*words, ""] if words[1:2] == [str(RANK)] else [None, "", ""]
    if kind and kind != state["kind"]:
        say(f"planted in {step}")
    if value == "once":
        FILE.unlink()
    state.update(kind=kind, value=value)
    if kind == "loader":
        next(iter(torch.utils.data.DataLoader(SlowSamples())))
    if kind == "garbage":
        kept.extend([] for _ in range(1_000_000 - len(kept)))
        gc.collect()
    time.sleep(float(os.environ.get("STEP_SLEEP", "0.05")))


def end_step(step, loss, further=""):
    say(f"step {step} rank {RANK} loss {loss!r} {further}end {time.time_ns()}")
    if step + 1 == int(os.environ.get("STEPS", "0")):
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        os._exit(0)


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, factor):
        context.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def wait_at_the_gate():
    while FILE.exists():
        time.sleep(0.5)


def plant_in(module):
    inner = module.forward

    def forward(tensor, *arguments, **keywords):
        kind = state["kind"]
        if kind == "slow":
            time.sleep(float(state["value"]))  # the slow line
        if kind == "leak":
            kept.append(torch.empty(int(state["value"]) << 20, dtype=torch.uint8, device=tensor.device))
        if kind == "stuck":
            wait_at_the_gate()
        if kind in ("gradnan", "spike"):
            tensor = ScaleGradient.apply(tensor, float("nan") if kind == "gradnan" else 1000.0)
        result = inner(tensor, *arguments, **keywords)
        if kind != "nan":
            return result
        return (result[0] * float("nan"), *result[1:]) if isinstance(result, tuple) else result * float("nan")

    module.forward = forward


def tiny_llama():
    """The faults go into model.layers.1.mlp."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=3, max_position_embeddings=512, **sizes))
    plant_in(model.model.layers[1].mlp)
    return model
