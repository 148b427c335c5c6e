//! `--profile-memory` on healthy jobs of real stacks.

use harness::require;
use serde_json::json;

use super::Stack;

#[test]
#[ignore = "slow tier"]
fn no_line_of_the_trainer_or_of_fsdp2_is_said_to_keep_memory() {
    require!(Root, Torch, Stacks);
    for (ranks, command) in [(1, "hf_trainer.py --npu"), (2, "torch_parallel.py fsdp2 --npu")] {
        let stack = Stack::start(ranks, command);
        let outcome = stack.tracer("attach", "--iterations 4 --profile-memory").run();
        stack.job.wait_for_steps(2 * ranks as usize);

        let summary = outcome.expect_status(0).json();
        for rank in 0..ranks as usize {
            assert_eq!(summary["ranks"][rank]["memory"]["kept"], json!([]), "{command}");
        }
    }
}
