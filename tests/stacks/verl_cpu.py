"""What verl needs to run on the CPU. verl imports it as a plugin, in each of its processes.

Each rollout server runs real vLLM from the program in VLLM_PROGRAM. Replica 1 gives much longer answers than replica 0.
The trainer gathers its weights for the transfer, but they do not reach vLLM, whose CPU build cannot share memory.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
import types
import urllib.request

import ray
import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform

ANSWER_TOKENS = [4, 48]
SERVE = (
    "--served-model-name tiny --host 127.0.0.1 --skip-tokenizer-init --enforce-eager --max-model-len 128 "
    "--max-num-batched-tokens 128 --max-num-seqs 8 --kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.1"
)


class Device(types.ModuleType):
    """torch.cpu, with the functions that verl expects of a device."""

    def __getattr__(self, name):
        answers = {"get_device_name": "CPU", "mem_get_info": (1 << 30, 1 << 30), "get_rng_state": torch.zeros(1)}
        return getattr(torch.cpu, name, lambda *_, **__: answers.get(name, 0))


@PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    device_module = property(lambda _: Device("cpu"))

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    set_device = synchronize = empty_cache = set_allocator_settings = lambda *_: None


set_platform(PlatformCPU())
torch.Tensor.pin_memory = lambda tensor: tensor

from verl.utils import distributed

# verl asks for "cpu:gloo,cpu:gloo", which torch refuses.
distributed.initialize_global_process_group_ray.__defaults__ = (None, "gloo")

from verl.workers.rollout import base, replica


class ServerAdapter(base.BaseRollout):
    async def update_weights(self, weights, **_):
        for _name, tensor in weights:
            tensor.sum()
        await asyncio.sleep(0.2)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


@ray.remote(num_cpus=0)
class vLLMHttpServer:
    def __init__(self, rank, model):
        self.rank = rank
        self.port = 8000 + rank
        variables = {name: value for name, value in os.environ.items() if name != "VERL_USE_EXTERNAL_MODULES"}
        command = [os.environ["VLLM_PROGRAM"], "serve", model, "--port", str(self.port), *SERVE.split()]
        self.vllm = subprocess.Popen(command, env=variables, stdout=sys.stderr)

    def complete(self, prompt):
        tokens = ANSWER_TOKENS[self.rank]
        body = {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        url = f"http://127.0.0.1:{self.port}/v1/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)["choices"][0]["token_ids"]

    def wait_until_ready(self):
        while self.vllm.poll() is None:
            with contextlib.suppress(OSError):
                self.complete([1])
                return f"127.0.0.1:{self.port}"
            time.sleep(0.5)
        raise RuntimeError("vLLM has ended")

    async def generate(self, prompt_ids, **_):
        tokens = await asyncio.to_thread(self.complete, prompt_ids)
        versions = dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"], 0)
        return replica.TokenOutput(token_ids=tokens, stop_reason="completed", extra_fields=versions)

    async def sleep(self):
        pass


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        self._server_handle = vLLMHttpServer.remote(self.replica_rank, self.model_config.path)
        self._server_address = await self._server_handle.wait_until_ready.remote()
        self.servers = [self._server_handle]


def compute_score(solution_str, **_):
    time.sleep(0.02)
    return len(solution_str) % 3


base._ROLLOUT_REGISTRY["cpu", "async"] = "verl_cpu.ServerAdapter"
replica.RolloutReplicaRegistry.register("cpu", lambda: Replica)
