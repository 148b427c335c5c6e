"""Reinforcement learning on Ray, with the names that verl 0.5 gives its actors and their methods.

Two actors generate, compute log-probabilities, make four optimizer steps with DDP, and copy their weights. The driver
computes the rewards, for as long as the file `reward` exists. The faults go into model.layers.1.mlp.

Besides the lines of faults.py, the driver prints `actors PID PID`, and `phase METHOD rank R step N from TIME to TIME`.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time

import ray

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--late-rank", action="store_true", help="the actors set their rank variables themselves")
parser.add_argument("--npu", action="store_true")
parser.add_argument("--tail", type=float, default=0, help="seconds for which one actor, in turn, generates longer")
parser.add_argument("--reward", type=float, default=0.1, help="seconds for which the driver computes rewards")
options = parser.parse_args()


@ray.remote(num_cpus=0)
class WorkerDict:
    def init_model(self, variables):
        os.environ.update(variables)
        import faults
        import torch

        self.faults, self.torch, self.phases = faults, torch, []
        self.device = torch.device("npu", faults.RANK) if options.npu else torch.device("cpu")
        if options.npu:
            torch.npu.set_device(self.device)
        torch.distributed.init_process_group("hccl" if options.npu else "gloo")
        self.model = faults.tiny_llama().to(self.device)
        self.rollout_model = faults.tiny_llama().to(self.device).eval()
        self.wrapped = torch.nn.parallel.DistributedDataParallel(self.model, init_sync=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=options.npu)
        torch.manual_seed(faults.RANK)
        return os.getpid()

    @contextlib.contextmanager
    def logged(self):
        method, start = sys._getframe(2).f_code.co_name, time.time_ns()
        yield
        self.phases.append((method, start, time.time_ns()))

    def generate_sequences(self, step):
        with self.logged(), self.torch.no_grad():
            self.faults.begin_step(step)
            tokens = self.torch.randint(3, 256, (4, 16))
            # The stand-in computes no real values, so nothing may depend on them there.
            decode = self.decode_blindly if options.npu else self.decode
            tokens = decode(tokens)
            tail_end = time.time() + (options.tail if step % 2 == self.faults.RANK else 0)
            while time.time() < tail_end:
                self.decode_blindly(tokens[:1])
            return tokens.tolist()

    def decode(self, tokens):
        return self.rollout_model.generate(tokens[:, :4], min_new_tokens=12, max_new_tokens=12, pad_token_id=0)

    def decode_blindly(self, tokens):
        for _ in range(3):
            self.rollout_model(input_ids=tokens.to(self.device)).logits.cpu()
        return tokens

    def compute_log_prob(self, sequences):
        with self.logged(), self.torch.no_grad():
            for tokens in self.torch.tensor(sequences).split(1):
                self.model(input_ids=tokens.to(self.device)).logits.log_softmax(-1).cpu()

    def update_actor(self, sequences):
        with self.logged():
            for tokens in self.torch.tensor(sequences).to(self.device).split(1):
                loss = self.wrapped(input_ids=tokens, labels=tokens).loss
                loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            return loss.item()

    def update_weights(self):
        with self.logged():
            self.rollout_model.load_state_dict(self.model.state_dict())
            time.sleep(0.05)
        phases, self.phases = self.phases, []
        return phases


def rank_variables(rank):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29611", "WORLD_SIZE": "2", "RANK": str(rank)}


def compute_reward():
    end = time.time() + options.reward
    while time.time() < end or os.path.exists("reward"):
        sum(range(10**5))


def start_actor(rank):
    variables = {} if options.late_rank else rank_variables(rank)
    path = {"PYTHONPATH": os.path.dirname(os.path.abspath(__file__))}
    return WorkerDict.options(runtime_env={"env_vars": variables | path}).remote()


ray.init(
    num_cpus=1,
    include_dashboard=False,
    object_store_memory=80 << 20,
    _temp_dir=tempfile.mkdtemp(),
    _node_ip_address="127.0.0.1",
)
actors = [start_actor(rank) for rank in range(2)]
print("actors", *ray.get([it.init_model.remote(rank_variables(rank)) for rank, it in enumerate(actors)]), flush=True)
for step in itertools.count():
    rollouts = ray.get([actor.generate_sequences.remote(step) for actor in actors])
    compute_reward()
    work = list(zip(actors, rollouts, strict=True))
    ray.get([actor.compute_log_prob.remote(rollout) for actor, rollout in work])
    losses = ray.get([actor.update_actor.remote(rollout) for actor, rollout in work])
    for rank, phases in enumerate(ray.get([actor.update_weights.remote() for actor in actors])):
        for method, start, end in phases:
            print(f"phase {method} rank {rank} step {step} from {start} to {end}")
        print(f"step {step} rank {rank} loss {losses[rank]!r} end {time.time_ns()}", flush=True)
    if step + 1 == int(os.environ.get("STEPS", "0")):
        break
