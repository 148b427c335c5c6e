"""FSDP2, a 1F1B pipeline, tensor parallelism or DDP, under torchrun. The faults go into layers.2.mlp."""

import argparse
import itertools

import faults
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mode", choices=["fsdp2", "pipeline", "tensor", "ddp"])
parser.add_argument("--recompute", choices=["reentrant", "plain", "selective"])
parser.add_argument("--compile", choices=["blocks", "loss"], help="each block, or only the loss function")
parser.add_argument("--eval-mode", action="store_true", help="train after model.eval(), to turn dropout off")
parser.add_argument("--scaler", action="store_true", help="a GradScaler, which skips a step that overflows")
parser.add_argument(
    "--float16", action="store_true", help="with a scaler that grows, and so overflows, every few steps"
)
parser.add_argument("--muon", action="store_true", help="Muon for the matrices, then AdamW for the rest")
parser.add_argument("--split", type=int, nargs="+", help="the number of layers in each stage of the pipeline")
parser.add_argument("--npu", action="store_true")
options = parser.parse_args()
device = torch.device("cpu")
if options.npu:
    import torch_npu

    device = torch.device("npu", faults.RANK)
    torch_npu.npu.set_device(device)
dist.init_process_group("hccl" if options.npu else "gloo")
world, WIDTH, LAYERS = dist.get_world_size(), 32, 4
KEPT = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default, torch.ops.aten.max.default]
RECOMPUTE = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(KEPT)},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, hidden):
        return hidden + self.mlp(self.norm(hidden))


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH) if 0 in layers else nn.Identity()
        self.layers = nn.ModuleDict({str(index): Block() for index in layers})

    def forward(self, hidden):
        hidden = self.first(hidden)
        for layer in self.layers.values():
            hidden = checkpoint(layer, hidden, **RECOMPUTE[options.recompute]) if options.recompute else layer(hidden)
        return hidden


torch.manual_seed(0)
split = options.split or [LAYERS // world] * world
first_layer = sum(split[: faults.RANK])
own = range(first_layer, first_layer + split[faults.RANK]) if options.mode == "pipeline" else range(LAYERS)
model = Model(own).to(device).train(not options.eval_mode)
if "2" in model.layers:
    faults.plant_in(model.layers["2"].mlp)
loss_of = nn.functional.mse_loss
if options.compile == "loss":
    loss_of = torch.compile(lambda output, target: (output - target).square().mean(), backend="aot_eager")
for block in model.layers.values() if options.compile == "blocks" else []:
    block.compile(backend="aot_eager")
if options.mode == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world,))
    for part in [*model.layers.values(), model]:
        fully_shard(part, mesh=mesh)
elif options.mode == "tensor":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh(device.type, (world,))
    for block in model.layers.values():
        parallelize_module(block.mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
elif options.mode == "pipeline":
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    # The stand-in cannot carry the messages with which the stages agree on their shapes, so they are given.
    example = torch.zeros(2, WIDTH).to(device)
    inputs, outputs = example.clone().requires_grad_(faults.RANK > 0), example.clone().requires_grad_()
    shapes = {"input_args": inputs, "output_args": outputs} if options.npu else {}
    stage = PipelineStage(model, faults.RANK, world, device, **shapes)
    schedule = Schedule1F1B(stage, 4, loss_fn=loss_of)
    if options.npu:
        stage._warmup_backward_result = lambda received_result: torch.ones(1)
        stage._warmup_forward_vote = lambda has_backward, received_acc: torch.ones(1)
else:
    model = nn.parallel.DistributedDataParallel(model, init_sync=False)
matrices = [it for it in model.parameters() if options.muon and it.dim() == 2]
others = [it for it in model.parameters() if not (options.muon and it.dim() == 2)]
optimizers = [torch.optim.Muon(matrices)] if matrices else []
optimizers.append(torch.optim.AdamW(others, lr=1e-3, foreach=options.npu))
growth = {"init_scale": 2.0**18, "growth_interval": 3} if options.float16 else {}
scaler = torch.amp.GradScaler(device.type, enabled=options.scaler or options.float16, **growth)
torch.manual_seed(0 if options.mode == "tensor" else faults.RANK)
for step in itertools.count():
    faults.begin_step(step)
    batch = torch.randn(8, WIDTH).to(device)
    loss = None
    if options.mode != "pipeline":
        with torch.autocast("cpu", torch.float16, enabled=options.float16):
            loss = loss_of(model(batch), batch)
        scaler.scale(loss).backward()
    elif faults.RANK == 0:
        schedule.step(batch)
    else:
        losses = []
        schedule.step(**({"target": batch, "losses": losses} if world - 1 == faults.RANK else {}))
        loss = sum(losses) if losses else None
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
    loss_value = None if loss is None else loss.item()
    # The stand-in's kernels compute nothing, so its loss is whatever the memory held, which may be a NaN.
    faults.end_step(step, None if options.npu else loss_value, f"scale {scaler.get_scale()} ")
