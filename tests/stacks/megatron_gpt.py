"""megatron-core's GPT, DDP, schedules and optimizers on the CPU, under torchrun. The faults go into the last local MLP."""

import argparse
import contextlib
import functools
import itertools

import faults
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pipeline", type=int, default=1)
parser.add_argument("--experts", type=int, help="with expert parallelism, which gives a second optimizer in the chain")
parser.add_argument("--distributed-optimizer", action="store_true")
parser.add_argument("--fuser", action="store_true", help="bias-dropout fusion, which Megatron does with torch.compile")
parser.add_argument("--no-main-param", action="store_true", help="as before 0.11, whose parameters lack that attribute")
parser.add_argument("--reuse", action="store_true", help="as with MindSpeed's --reuse-fp32-param")
options = parser.parse_args()
torch.compiler.set_stance(**{"force_backend": "aot_eager"} if options.fuser else {"stance": "force_eager"})


def on_cpu(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        return function(*arguments, **keywords)

    return call


# Megatron names CUDA in many places. These send all of that to the CPU.
for name in ["tensor", "zeros", "ones", "empty", "full", "arange"]:
    setattr(torch, name, on_cpu(getattr(torch, name)))
type_of = torch.Tensor.type
torch.Tensor.type = lambda it, *to: type_of(it, *to) if to else type_of(it).replace("torch.", "torch.cuda.")
torch.Tensor.cuda = lambda it, *_, **__: it
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
moe_utils.te_general_gemm = None
torch.cuda.is_current_stream_capturing = lambda: False
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()

torch.distributed.init_process_group("gloo")
experts = 2 if options.experts else 1
parallel_state.initialize_model_parallel(1, options.pipeline, expert_model_parallel_size=experts)
torch.manual_seed(0)
config = TransformerConfig(
    num_layers=4,
    hidden_size=32,
    num_attention_heads=2,
    use_cpu_initialization=True,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
    pipeline_model_parallel_size=options.pipeline,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    add_bias_linear=False,
    batch_p2p_comm=False,
    bias_dropout_fusion=options.fuser,
    num_moe_experts=options.experts,
    expert_model_parallel_size=experts,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(options.experts),
    128,
    16,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
)
mlp = gpt.decoder.layers[-1].mlp
faults.plant_in(gpt.decoder.layers[-1].pre_mlp_layernorm if options.experts else mlp)
sharded = {"use_distributed_optimizer": options.distributed_optimizer}
model = DistributedDataParallel(
    config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded), Float16Module(config, gpt)
)
optimizer = get_megatron_optimizer(
    OptimizerConfig(lr=1e-3, clip_grad=0.1, bf16=True, params_dtype=torch.bfloat16, **sharded), [model]
)
for parameter in gpt.parameters() if options.no_main_param else []:
    vars(parameter).pop("main_param", None)


def reuse_storage(member):
    """While the masters are updated, the model's weights hold other bits."""
    copy_back, step = member._copy_main_params_to_model_params, member.step_with_ready_grads

    def step_with_ready_grads():
        for parameter in gpt.parameters():
            parameter.data.fill_(float("nan"))
        result = step()
        copy_back()
        return result

    member.step_with_ready_grads = step_with_ready_grads


for member in optimizer.chained_optimizers if options.reuse else []:
    reuse_storage(member)


def forward_step(_batches, chunk):
    tokens = torch.randint(0, 128, (2, 16))
    mask = torch.ones(1, 1, 16, 16).triu(1).bool()
    losses = chunk(tokens, torch.arange(16).expand(2, 16), mask, labels=tokens)
    return losses, lambda it: (it.float().mean(), {"loss": it.float().mean().item()})


for step in itertools.count():
    faults.begin_step(step)
    model.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=16,
        micro_batch_size=2,
        forward_only=False,
    )
    _, norm, _ = optimizer.step()
    faults.end_step(step, sum(it["loss"] for it in losses) / 2 if losses else None, f"norm {norm} ")
