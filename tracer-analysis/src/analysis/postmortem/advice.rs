//! What to do about each cause.

use crate::model::language::phrase;
use crate::model::logs::Cause;

/// What to collect when the logs at hand do not decide.
pub const COLLECT: &str =
    "Collect ~/ascend/log (or ASCEND_PROCESS_LOG_PATH), the console and the output of dmesg";

pub fn remedy(cause: Cause) -> &'static str {
    match cause {
        Cause::DeviceMemoryError => phrase(
            "Take that host out of the job, and restart from a checkpoint. Check the device with `npu-smi info -t ecc`.",
        ),
        Cause::DeviceLost => phrase(
            "Take that host out of the job, and restart from a checkpoint. Check it with `npu-smi info -t health` and dmesg.",
        ),
        Cause::HostOutOfMemory => phrase(
            "Give the job more memory on the host, or use fewer data-loader workers and less offloading. \
             `npu-trace monitor` warns if memory grows steadily.",
        ),
        Cause::DeviceOutOfMemory => phrase(
            "Lower the micro-batch size or the sequence length. torch_npu's message on the console has the figures that say more.",
        ),
        Cause::AiCoreError | Cause::AiCpuError => phrase(
            "Check the kernel's inputs, above all indices and shapes. Run with ASCEND_LAUNCH_BLOCKING=1 to get the Python line. \
             If only this device fails, whatever the data, replace it.",
        ),
        Cause::SetUpError => phrase(
            "Check that no earlier job is left (`npu-smi info`), that the ports are up and free, and that all hosts have the same settings.",
        ),
        Cause::PythonException => {
            phrase("Fix the code or the data at that line. Restarting the other hosts will not help.")
        }
        Cause::Signal => phrase(
            "After SIGKILL, add the host's dmesg to the logs: it shows whether memory ran out. \
             After a crash, run with PYTHONFAULTHANDLER=1 to get the Python line.",
        ),
        Cause::Exit => phrase(
            "Read that process's own standard error, which is not among these logs or has no traceback.",
        ),
        Cause::LinkError | Cause::CopyError => phrase(
            "Check the ports with `hccn_tool -i DEVICE -link -g` and `-link_stat -g`, then the optical modules and the switch.",
        ),
        Cause::CollectiveMismatch | Cause::WaitCycle => phrase(
            "Look for a condition that differs between ranks and that skips or changes a collective, such as an uneven number of batches.",
        ),
        Cause::NeverArrived => phrase(
            "Read that rank's console and its host's dmesg. If it was only slow, as in loading or saving, raise the time-out. \
             Next time, `npu-trace hang` shows its line while the job still waits.",
        ),
        Cause::Timeout => phrase(
            "Check the network between these ranks. Next time, `npu-trace hang` shows each rank's line while the job still waits.",
        ),
        Cause::Stopped => phrase(
            "Find out who stopped the job. If it had stopped making steps before, `npu-trace hang` finds the rank next time.",
        ),
        Cause::OtherError => {
            phrase("Add the job's console to the logs: it shows whether this error ended the job.")
        }
    }
}
