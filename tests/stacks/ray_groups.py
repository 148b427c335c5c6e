"""A driver of a running Ray cluster, with two groups of actors that each count their ranks from 0, and a judge.

The policy's actors run their methods in the main thread, the critic's in a pool of threads, and the judge's in an event
loop. The driver computes for as long as the file `reward` exists, and the judge waits for as long as `judge` does.
The faults of faults.py go into the critic.
"""

import asyncio
import itertools
import os
import time

import ray

FOLDERS = os.getcwd(), os.path.dirname(os.path.abspath(__file__))


class Group:
    def __init__(self):
        os.chdir(FOLDERS[0])
        import faults
        import torch

        self.faults, self.torch, self.model = faults, torch, torch.nn.Linear(8, 8)
        torch.distributed.init_process_group("gloo")
        if isinstance(self, Critic):
            faults.plant_in(self.model)

    def update(self, step):
        if isinstance(self, Critic):
            self.faults.begin_step(step)
        self.torch.distributed.all_reduce(self.model(self.torch.ones(8)).detach())


class Policy(Group):
    pass


class Critic(Group):
    pass


class Judge:
    async def score(self):
        await asyncio.sleep(0)
        while os.path.exists(f"{FOLDERS[0]}/judge"):
            time.sleep(0.1)  # noqa: ASYNC251


def start(group, rank, port, **options):
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "RANK": str(rank)}
    environment = {"env_vars": variables | {"PYTHONPATH": FOLDERS[1]}}
    return ray.remote(group).options(num_cpus=0, runtime_env=environment, **options).remote()


ray.init(address="auto")
policy = [start(Policy, rank, 29611) for rank in range(2)]
ray.get([actor.update.remote(0) for actor in policy])
critic = [start(Critic, rank, 29612, max_concurrency=2) for rank in range(2)]
judge = ray.remote(Judge).options(num_cpus=0).remote()
for step in itertools.count():
    ray.get([actor.update.remote(step) for actor in policy])
    ray.get(judge.score.remote())
    if os.path.exists("reward"):
        print("computing rewards", flush=True)
    while os.path.exists("reward"):
        sum(range(10**5))
    ray.get([actor.update.remote(step) for actor in critic])
    print(f"step {step}", flush=True)
