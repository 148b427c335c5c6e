"""verl's own trainer, with GRPO, FSDP2 and a reference model, on two ranks and two rollout servers. See verl_cpu.py.

Arguments are further settings of verl. It logs each step in a line with `step:N` and the times of its phases.
"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

import pandas
import ray
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

STACKS = Path(__file__).resolve().parent
MODEL = Path("model").resolve()
PROMPTS = Path("prompts.parquet").resolve()
SETTINGS = f"""
algorithm.adv_estimator=grpo
data.train_files={PROMPTS} data.val_files={PROMPTS} data.val_max_samples=8 data.train_batch_size=4
data.max_prompt_length=16 data.max_response_length=48 data.dataloader_num_workers=0
actor_rollout_ref.model.path={MODEL} actor_rollout_ref.model.use_remove_padding=False
+actor_rollout_ref.model.override_config.attn_implementation=eager
actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.actor.use_kl_loss=True
actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1
actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1
actor_rollout_ref.rollout.name=cpu actor_rollout_ref.rollout.n=2 actor_rollout_ref.rollout.tensor_model_parallel_size=1
actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 actor_rollout_ref.rollout.calculate_log_probs=False
actor_rollout_ref.rollout.agent.num_workers=1
reward.num_workers=1 reward.custom_reward_function.path=pkg://verl_cpu
transfer_queue.backend.SimpleStorage.num_data_storage_units=1
trainer.device=cpu trainer.n_gpus_per_node=2 trainer.logger=[console] trainer.val_before_train=False
trainer.total_epochs=1000
"""

sys.argv[1:], further_settings = [str(MODEL)], sys.argv[1:]
runpy.run_path(str(STACKS / "vllm_model.py"))
tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(512)}, unk_token="w0"))
tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
template = "{% for message in messages %}{{ message.content }} {% endfor %}"
special = {"pad_token": "w0", "eos_token": "w2"}
PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special).save_pretrained(MODEL)
prompts = [[{"role": "user", "content": f"w{number} w7"}] for number in range(3, 259)]
labels = [{"ground_truth": ""}] * len(prompts)
pandas.DataFrame({"data_source": "made up", "prompt": prompts, "reward_model": labels}).to_parquet(PROMPTS)

os.environ.update(VERL_USE_EXTERNAL_MODULES="verl_cpu", VERL_PLATFORM="cpu", VERL_ENGINE_DEVICE="cuda")
ray.init(
    num_cpus=16,
    num_gpus=2,
    include_dashboard=False,
    object_store_memory=200 << 20,
    _temp_dir=tempfile.mkdtemp(),
    _node_ip_address="127.0.0.1",
)
sys.argv[1:] = SETTINGS.split() + further_settings
runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
