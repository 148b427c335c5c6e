"""A worker extension of vLLM that plants the faults of faults.py in the second layer's MLP.

Give it as `--worker-extension-cls vllm_faults.Faults`. vLLM makes it a base class of the worker.
"""

import itertools

import faults
import torch
from vllm.model_executor.models import llama


class Faults:
    pass


def init_with_faults(layer, *arguments, **keywords):
    init_layer(layer, *arguments, **keywords)
    if not keywords["prefix"].endswith("layers.1"):
        return
    faults.RANK = torch.distributed.get_rank()
    faults.plant_in(layer.mlp)
    steps = itertools.count()
    layer.register_forward_pre_hook(lambda *_: faults.begin_step(next(steps)))


init_layer = llama.LlamaDecoderLayer.__init__
llama.LlamaDecoderLayer.__init__ = init_with_faults
