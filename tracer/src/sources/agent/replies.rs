//! What the agent's replies mean, as events and as messages for the user.

use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};
use tracer_common::control::{Reply, outcome};
use tracer_common::ring::kind;

use crate::target::cann;

/// If the tracer is stopped, for example by Ctrl-Z, the agent stops profiling after this long.
pub(super) const SILENT_TRACER_TIMEOUT_MS: u32 = 10_000;
/// The advice for a job whose Python does not release the GIL.
pub const GIL_ADVICE: &str = "`npu-trace hang` shows what holds it, and needs no GIL.";
/// The advice for a failure of MSPTI itself.
pub const CHECK_INSTALL: &str =
    "Check that CANN's toolkit, its MSPTI package and the driver are of matching releases.";

/// Something that the agent reports after MSPTI was asked to start.
#[derive(Debug)]
pub enum AgentEvent {
    /// MSPTI is running.
    Started {
        /// The highest correlation id of any earlier capture of this process.
        last_stale_id: u64,
        has_kernels: bool,
        has_collectives: bool,
    },
    /// MSPTI stopped as asked, and has passed on all there was.
    Stopped,
    /// MSPTI stopped in the same way, because the job is exiting.
    JobExiting,
    /// The agent's socket closed.
    Gone,
    /// MSPTI could not start, or stopped by itself.
    Failed(Notice),
}

impl AgentEvent {
    pub(super) fn from_reply(reply: &Reply) -> Self {
        let has = |kind: u16| reply.code & (1 << kind) != 0;
        match reply.outcome {
            outcome::STARTED => Self::Started {
                last_stale_id: reply.last_stale_id,
                has_kernels: has(kind::KERNEL),
                has_collectives: has(kind::COMMUNICATION),
            },
            outcome::TOO_MANY_LOST => {
                let text = format!(
                    "MSPTI stays off: the device has left {} launches unanswered, and libmspti keeps each in the job's memory",
                    reply.code
                );
                let advice =
                    "Stop any other profiler that uses this device. Steps and host calls are still recorded.";
                Self::Failed(Notice::warning(NoticeKind::MsptiBacklogFull, text).with_advice(advice))
            }
            outcome::STOPPED => Self::Stopped,
            outcome::JOB_EXITING => Self::JobExiting,
            outcome::CALLBACKS_REPLACED => Self::Failed(cann::stopped_for_other_profiler()),
            _ => {
                let refusal = explain_refusal(reply);
                Self::Failed(cann::unusable(refusal.text, refusal.advice.unwrap_or_default()))
            }
        }
    }
}

/// The C string at the start of `bytes`.
pub(super) fn text_before_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// Why the agent refused a request, and what the user can do.
pub(super) fn explain_refusal(reply: &Reply) -> Diagnostic {
    let detail = text_before_nul(&reply.text);
    match reply.outcome {
        outcome::DESTRUCTORS_NOT_REMOVED => Diagnostic::new(
            "libmspti cannot be kept from running its destructors, which could ruin the job's exit",
        )
        .with_advice("A security module may forbid mprotect. Use --no-agent."),
        outcome::TRACER_SILENT => {
            let seconds = SILENT_TRACER_TIMEOUT_MS / 1000;
            Diagnostic::new(format!(
                "the agent stopped, as npu-trace read nothing for {seconds} s"
            ))
            .with_advice("Do not suspend npu-trace during a capture.")
        }
        outcome::LOAD_FAILED => {
            Diagnostic::new(format!("MSPTI does not load: {detail}")).with_advice(CHECK_INSTALL)
        }
        outcome::FUNCTION_MISSING => Diagnostic::new(format!(
            "this CANN is too old or incomplete for MSPTI: it lacks {detail}"
        ))
        .with_advice(CHECK_INSTALL),
        outcome::ALREADY_SUBSCRIBED => {
            Diagnostic::new("another client is subscribed to MSPTI in this job, and it allows only one")
                .with_advice(
                    "Stop that profiler (msMonitor's npu-monitor, or the job's own), then attach again.",
                )
        }
        outcome::CALL_FAILED => {
            Diagnostic::new(format!("{detail} failed with result {}", reply.code)).with_advice(CHECK_INSTALL)
        }
        outcome::TOO_MANY_CLIENTS => Diagnostic::new("eight other captures of this job are running")
            .with_advice("Wait for one to end."),
        outcome::OUT_OF_MEMORY => Diagnostic::new("the job has no memory to spare for MSPTI's buffers")
            .with_advice("Use --no-agent."),
        outcome::FORKED => Diagnostic::new("this process was forked from one that had been traced")
            .with_advice("Attach to its parent."),
        outcome::NO_OPEN_DEVICE => Diagnostic::new("the job has no device open")
            .with_advice("Attach to a trainer, once it has started."),
        outcome::PYTHON_NOT_RUNNING => Diagnostic::new("its Python is starting or ending")
            .with_advice("Attach to a job that is under way."),
        outcome::PYTHON_BUSY => {
            Diagnostic::new("its Python has not let go of the GIL since an earlier attempt")
                .with_advice(GIL_ADVICE)
        }
        other => Diagnostic::new(format!("the agent gave the unexpected answer {other}"))
            .with_advice("Please report this."),
    }
}
