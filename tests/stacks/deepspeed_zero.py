"""DeepSpeed on a tiny Llama, under torchrun. In bfloat16 too, it skips a step whose gradients are not finite."""

import argparse
import itertools
import sys

import faults

# isort: split
import deepspeed
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--float32", action="store_true")
parser.add_argument("--float32-sums", action="store_true", help="at stage 1, this chooses BF16_Optimizer")
options = parser.parse_args()
# Collectives then go through torch.distributed, as on an NPU, and nothing is compiled.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
model = faults.tiny_llama()
decayed = [it for it in model.parameters() if it.dim() > 1]
others = [it for it in model.parameters() if it.dim() <= 1]
optimizer = torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0.0}], lr=1e-3)
# ZeRO-3 steps the optimizer once for each sub-group.
zero = {"stage": options.stage, "sub_group_size": 20_000, "reduce_bucket_size": 100_000}
zero |= {"allgather_bucket_size": 100_000, "stage3_param_persistence_threshold": 100}
config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
config |= {"zero_optimization": zero, "steps_per_print": 10**9, "bf16": {"enabled": not options.float32}}
if options.float32_sums:
    config["data_types"] = {"grad_accum_dtype": "fp32"}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
torch.manual_seed(faults.RANK)
for step in itertools.count():
    faults.begin_step(step)
    losses = []
    for _ in range(2):
        tokens = torch.randint(0, 256, (2, 16))
        loss = engine(input_ids=tokens, labels=tokens).loss
        losses.append(loss.item())
        engine.backward(loss)
        engine.step()
    faults.end_step(step, sum(losses) / 2, f"norm {float(engine.get_global_grad_norm() or 0)} ")
