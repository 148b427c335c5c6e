"""Small jobs that compile, export, copy or coalesce in each step, or whose steps are unusual.

Each step's line ends in what the job can see of its own work, such as how often it has compiled.
"""

import argparse
import copy
import io
import itertools
import pickle
import sys
import time
import types

import faults
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16), nn.Tanh()), nn.Dropout(0.1), nn.Linear(16, 4))
optimizer = torch.optim.AdamW(model.parameters())


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def compilations():
    return counters["frames"]["total"], counters["stats"]["unique_graphs"]


def train(forward=model, update=optimizer.step):
    optimizer.zero_grad()
    loss = forward(torch.randn(8, 16)).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    update()
    return loss


def compiled_optimizer():
    update = compiled(optimizer.step)
    while True:
        yield train(update=update), compilations()


def compiled_step():
    whole = compiled(train)
    while True:
        yield whole(), compilations()


def compiled_backward():
    """Compiled autograd, which takes the hooks of tensors into its graph."""
    torch._dynamo.config.compiled_autograd = True
    # How many frames the compiler looks at then differs from run to run.
    yield from ((loss, graphs) for loss, (_, graphs) in compiled_step())


def compiling_anew():
    """Eager steps and first compilations take turns. A hook of its own makes the compiler read `_call_impl`."""
    model[1].register_forward_hook(lambda *_: None)
    while True:
        yield train(), compilations()
        torch._dynamo.reset()
        whole = compiled(model, fullgraph=True)
        for _ in range(3):
            yield train(whole), compilations()
        model[1].compile(backend="aot_eager")
        for _ in range(3):
            yield train(), compilations()
        model[1]._compiled_call_impl = None


def exporting():
    sample = torch.ones(8, 16)
    sizes = [
        lambda: len(torch.export.export(model, (sample,)).graph.nodes),
        lambda: len(torch.export.export(model, (sample,), strict=True).graph.nodes),
        lambda: len(list(torch.jit.trace(model, sample, check_trace=False).inlined_graph.nodes())),
        lambda: len(list(torch.jit.script(model).inlined_graph.nodes())),
        lambda: len(torch.fx.symbolic_trace(model).graph.nodes),
        lambda: len(torch.fx.experimental.proxy_tensor.make_fx(model)(sample).graph.nodes),
        lambda: torch.func.grad(lambda it: model(it).sum())(sample).sum().item(),
        lambda: torch.inference_mode()(model)(sample).sum().item(),
    ]
    for size in itertools.cycle(sizes):
        yield train(), size()


def exporting_strictly():
    """It spends most of its time in the compiler, though it calls no compiled function."""
    model[1].register_forward_hook(lambda *_: None)
    while True:
        yield train(), len(torch.export.export(model, (torch.ones(8, 16),), strict=True).graph.nodes)


def copying():
    while True:
        output = model(torch.ones(1, 16))
        file = io.BytesIO()
        torch.save([model, optimizer, output], file)
        twin, twins_optimizer = copy.deepcopy([model, optimizer])
        twin(torch.ones(1, 16))
        yield train(), (len(file.getvalue()), len(pickle.dumps(twins_optimizer.state_dict()["param_groups"])))


def coalescing():
    dist.init_process_group("gloo")
    torch.manual_seed(faults.RANK)

    def update(is_asynchronous):
        with dist._coalescing_manager(dist.group.WORLD, async_ops=is_asynchronous) as batch:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad, async_op=is_asynchronous)
            # A real block is open for microseconds.
            time.sleep(0.02)
        batch.wait()
        sent, received = torch.ones(4), torch.empty(4)
        transfers = [dist.P2POp(dist.isend, sent, 1 - faults.RANK), dist.P2POp(dist.irecv, received, 1 - faults.RANK)]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        optimizer.step()

    for step in itertools.count():
        yield train(update=lambda step=step: update(step % 2 == 0)), 0


def own_group():
    """Its process group is written in Python, and passes its calls on to the class that it extends."""

    class Group(dist.ProcessGroup):
        def allreduce(self, *arguments):
            return super().allreduce(*arguments)

    store = dist.HashStore()
    group = Group(0, 1)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, dist.ProcessGroupGloo(store, 0, 1))
    while True:
        loss = train().detach()
        group.allreduce([loss]).wait()
        yield loss, 0


def adversarial():
    """A GAN: each step has a backward pass and an optimizer for the critic, and then for the generator."""
    global critics_optimizer
    critic = nn.Linear(4, 1)
    critics_optimizer = torch.optim.AdamW(critic.parameters())
    while True:
        critics_optimizer.zero_grad()
        critic(model(torch.randn(8, 16)).detach()).mean().backward()
        critics_optimizer.step()
        time.sleep(0.02)
        yield train(lambda it: critic(model(it))), 0


def counting_like_megatron():
    """megatron-core has not the module in which Megatron's training script keeps its count."""
    module = sys.modules["megatron.training.global_vars"] = types.ModuleType("megatron.training.global_vars")
    for iteration in itertools.count(5000):
        module._GLOBAL_ARGS = types.SimpleNamespace(curr_iteration=iteration)
        yield train(), 0


def skipping():
    """It leaves out its optimizer by itself."""
    faults.plant_in(model[1])
    while True:
        loss = model(torch.randn(8, 16)).square().mean()
        loss.backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        yield loss, 0


def waiting_in_its_scaler():
    """Its first three steps overflow. It waits inside the scaler's call, as a job does for its device."""
    scaler = torch.amp.GradScaler("cpu")
    unscale = scaler.unscale_
    scaler.unscale_ = lambda updater: (time.sleep(0.3), unscale(updater))
    for step in itertools.count():
        optimizer.zero_grad()
        loss = model(torch.randn(8, 16)).square().mean()
        scaler.scale(loss * float("inf") if step < 3 else loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss, 0


def evaluating():
    """Every tenth step also evaluates, in a loop that has no function of its own."""
    batches = torch.utils.data.DataLoader(torch.ones(3000, 16))
    for step in itertools.count(1):
        if step % 10 == 0:
            with torch.no_grad():
                for batch in batches:
                    model.eval()(batch.expand(256, 16))
            model.train()
        yield train(lambda it: model(it.repeat(2000, 1))), 0


def sparse():
    """The embedding's gradient is sparse. The backbone is frozen, and in eval mode."""
    parts = nn.ModuleDict({"backbone": model.eval().requires_grad_(False), "table": nn.Embedding(100, 4, sparse=True)})
    parts.forward = lambda: (model(torch.randn(8, 16)) + parts.table(torch.randint(100, (8,)))).square().mean()
    updater = torch.optim.SparseAdam(list(parts.table.parameters()))
    faults.plant_in(model[1])
    while True:
        updater.zero_grad()
        loss = parts()
        loss.backward()
        if faults.state["kind"] == "gradnan":
            parts.table.weight.grad *= float("nan")
        updater.step()
        yield loss, 0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job", type=lambda name: globals()[name])
steps = parser.parse_args().job()
for step in itertools.count():
    faults.begin_step(step)
    loss, seen = next(steps)
    faults.end_step(step, loss.item(), f"seen {seen} ")
