"""Reinforcement learning on Ray with names that npu-trace does not know, and with each role in actors of its own.

Two actors sample answers, for 0.2 s and for 0.8 s. The driver scores them for 0.4 s, in no function of its own.
One actor then makes three optimizer steps.
"""

import asyncio
import itertools
import tempfile
import time

import ray
import torch


def rank_variables(rank, size, port):
    variables = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {"env_vars": {name: str(value) for name, value in variables.items()}}


@ray.remote(num_cpus=0)
class Sampler:
    async def sample_answers(self, seconds):
        await asyncio.sleep(seconds)
        return torch.ones(4)


@ray.remote(num_cpus=0)
class Learner:
    def __init__(self):
        self.model = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters())

    def train_policy(self, answers):
        for _ in range(3):
            self.model(sum(answers)).sum().backward()
            self.optimizer.step()
            time.sleep(0.1)


ray.init(
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=80 << 20,
    _temp_dir=tempfile.mkdtemp(),
    _node_ip_address="127.0.0.1",
)
samplers = [Sampler.options(runtime_env=rank_variables(rank, 2, 29621)).remote() for rank in range(2)]
learner = Learner.options(runtime_env=rank_variables(0, 1, 29622)).remote()
for step in itertools.count():
    answers = ray.get([samplers[0].sample_answers.remote(0.2), samplers[1].sample_answers.remote(0.8)])
    time.sleep(0.4)
    ray.get(learner.train_policy.remote(answers))
    print(f"step {step} rank 0 end {time.time_ns()}", flush=True)
