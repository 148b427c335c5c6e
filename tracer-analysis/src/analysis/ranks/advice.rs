//! The advice for the findings that compare ranks. It names only tools that the job's machines have.

use crate::analysis::advice::GARBAGE_COLLECTION;
use crate::analysis::finding::Cause;
use crate::analysis::workload::Workload;
use crate::model::language::phrase;

pub(super) const BALANCE_SEQUENCES: &str = "Give each rank and micro-batch the same sum of squared sequence lengths: \
    sort the samples by length, or pack them.";
pub(super) const BALANCE_EXPERTS: &str = "Balance the experts' load: raise the auxiliary loss, \
    set a capacity factor, or put busy experts on different ranks.";

/// What to do about a rank that is slow for this cause.
pub(super) fn for_cause(cause: Cause, workload: Workload) -> &'static str {
    match cause {
        Cause::Device if workload.is_gpu => phrase(
            "Check the card with nvidia-smi: its clock, temperature, power and ECC errors. Then swap it, or move the rank.",
        ),
        Cause::Device => phrase(
            "Check the card with npu-smi: its clock, temperature, power and ECC errors. Then swap it, or move the rank.",
        ),
        Cause::UnevenWork => {
            phrase("Balance the work: sequence lengths or batch sizes across ranks, or the experts' load.")
        }
        Cause::DataLoading if workload.is_torch() => phrase(
            "Check this rank's shard, its storage and its loader workers. Raise num_workers or prefetch_factor.",
        ),
        Cause::DataLoading => phrase("Check this rank's shard, its storage and its loader workers."),
        Cause::GarbageCollection => phrase(GARBAGE_COLLECTION),
        Cause::Copies => phrase(
            "Look for what only it copies, and check its card's PCIe link and the NUMA node of its memory.",
        ),
        Cause::Host if workload.is_gpu => {
            phrase("Look for what competes for its cores, and for logging or saving that only it does.")
        }
        Cause::Host => phrase(
            "Look for what competes for its cores, and for logging or saving that only it does. \
             --with-stack --host-sys cpu --gc-detect-threshold 1 shows which.",
        ),
        Cause::Link if workload.is_gpu => {
            phrase("Check the link's rate and its error counters; then its cable and switch port.")
        }
        Cause::Link => phrase(
            "Check the link with hccn_tool -i DEVICE -link -g and -stat -g: \
             flaps, PFC pauses and retransmissions; then its cable and switch port.",
        ),
    }
}

pub(super) const SLOW_HOST: &str =
    "Check the host's cooling, power supply and power limits. Then replace the host.";
pub(super) const SLOW_COLLECTIVE: &str =
    "Look in the communication library's log for retries, time-outs or another algorithm at that call.";
pub(super) const ROAMING_LOADER: &str =
    "Let the loaders fetch further ahead, so that a slow fetch is hidden. Check the storage.";
