//! The error codes and the words that matter, and what they mean.
//!
//! Codes stay the same between releases, and wording changes. So a row has the code where there is one.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};

use self::Sign::{Fatal, Fault, Relay, Waiting};
use crate::model::logs::Cause::{
    self, AiCoreError, AiCpuError, DeviceLost, DeviceMemoryError, DeviceOutOfMemory, HostOutOfMemory,
    LinkError, SetUpError, Stopped,
};
use crate::model::logs::{Event, Stage};

/// What a line with certain words says about its process. A text is the rest of a sentence about the process.
#[derive(Clone, Copy)]
pub enum Sign {
    /// An error after which no process goes on.
    Fatal(Cause, &'static str),
    /// An error that a job can catch.
    Fault(Cause, &'static str),
    /// The process is a victim of something else.
    Waiting(Stage),
    /// The process passes on another's failure.
    Relay,
}

/// Any of the words gives the sign. If a line has the words of several rows, the first row wins.
type Row = (&'static [&'static str], Sign);

/// What any error line can say.
#[rustfmt::skip]
const IN_ERRORS: &[Row] = &[
    (&["507054", "HBM MULTI BIT ECC ERROR", "Multi-bit ECC error"], Fatal(DeviceMemoryError, "had a multi-bit ECC error in its device's memory")),
    (&["507053", "UCE ERROR"], Fatal(DeviceMemoryError, "had an uncorrectable error in its device's memory")),
    (&["507055", "SUSPECT MEM ERROR"], Fault(DeviceMemoryError, "probably had an error in its device's memory")),
    (&["507010", "] lost heartbeat"], Fatal(DeviceLost, "lost the heartbeat of its device")),
    (&["507056", "HCCS LINK ERROR", "UB LINK ERROR"], Fatal(LinkError, "had an error on a link of its device")),
    (&["EI0002", "507048", "fftsplus task timeout", "Watchdog caught collective"], Waiting(Stage::Collective)),
    (&["EI0015", "topo exchange agent get socket timeout", "receive msg length from fdhandle failed"], Waiting(Stage::Joining)),
    (&["EI0006", "EI0010", "socket establish timeout", "connected p2p timeout", "Transport init error", "get socket timeout",
       "connection failure between"], Waiting(Stage::Linking)),
    (&["EI0013"], Waiting(Stage::Sending)),
    (&["EI0012"], Waiting(Stage::Copying)),
    (&["507035", "507036", "vector core exception", "aivec error", "aivector error"], Fatal(AiCoreError, "had an exception in a vector core")),
    (&["507015", "507016", "aicore exception", "aicore error"], Fatal(AiCoreError, "had an exception in an AI Core")),
    (&["507042", "507043", "507044", "507045"], Fatal(AiCoreError, "ran a kernel that read or wrote outside its memory")),
    (&["507049", "507050"], Fault(AiCoreError, "had an exception in an FFTS+ task")),
    (&["507014", "507034", "aicore timeout", "vector core timeout"], Fault(AiCoreError, "ran a kernel that timed out")),
    (&["507018", "aicpu exception", "Aicpu kernel execute failed"], Fatal(AiCpuError, "had an exception on the AI CPU")),
    (&["507017", "E30008", "aicpu timeout"], Fault(AiCpuError, "ran an AI CPU kernel that timed out")),
    (&["NPU out of memory", "EL0004", "EI0011", "EI0007", "207001", "207018", "halMemAlloc failed"], Fault(DeviceOutOfMemory, "ran out of device memory")),
    (&["EJ0001", "last training process is running"], Fault(SetUpError, "found its device still in use by an earlier job")),
    (&["EJ0002", "network port is down"], Fault(SetUpError, "found the network port of its device down")),
    (&["EJ0003", "Failed to bind the IP port", "whether the port is be"], Fault(SetUpError, "found its port in use by another process")),
    (&["EJ0004", "EI0004", "EI0014", "EI0017"], Fault(SetUpError, "has a rank table that is invalid or does not fit the host")),
    (&["EI0001", "EI0016"], Fault(SetUpError, "has an invalid HCCL setting")),
    (&["EI0008"], Fault(SetUpError, "has another version of HCCL than its peer")),
    (&["507033", "E30003", "E39007"], Fault(SetUpError, "could not start its device")),
    (&["207004", "107001", "EL0001", "EL0002"], Fault(SetUpError, "did not find its device")),
    (&["507046", "507047", "EE1002", "107019", "107020", "507057", "SUSPECT REMOTE ERROR", "HCCL OP RETRY FAILED"], Waiting(Stage::Unknown)),
];

/// What only the text of an exception can say. Warnings use the same words.
#[rustfmt::skip]
const IN_EXCEPTIONS: &[Row] = &[
    (&["ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "EngineDeadError", "ActorDiedError",
       "RayActorError", "RayTaskError", "Worker failed with error", "Engine core initialization failed",
       "WorkerProc initialization failed", "RuntimeError: cancelled", "CalledProcessError", "RPC call to "], Relay),
    (&["KeyboardInterrupt", "SignalException"], Fault(Stopped, "was interrupted by a signal from outside")),
    (&["DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory", "running low on memory", "MemoryError"],
     Fault(HostOutOfMemory, "could not allocate memory on its host")),
    (&["EADDRINUSE", "ddress already in use"], Fault(SetUpError, "found its port in use by another process")),
    (&["Connection closed by peer", "gloo/transport/tcp/pair.cc", "Failed to recv, got 0 bytes", "RendezvousConnectionError",
       "RendezvousClosedError"], Waiting(Stage::Disconnected)),
    (&["Timed out waiting", "monitoredBarrier", "pair closure", "op.preamble.length"], Waiting(Stage::Collective)),
    (&["DistBackendError", "DistStoreError", "DistNetworkError", "RendezvousTimeoutError", "Socket Timeout", "wait timeout after",
       "client socket has timed out", "HCCL function error", "HCCL error", "function error: Hccl", "operator name is Hccl",
       "ERR02200"], Waiting(Stage::Unknown)),
];

/// After these words, the vendor lists everything that could have gone wrong.
const BOILERPLATE: [&str; 5] = [
    "Possible Cause",
    "Solution:",
    "possible causes",
    "Possible Reason",
    "following reasons",
];

/// With more words than this, a search cannot use the processor's vector instructions.
const MAX_WORDS_IN_QUICK_SEARCH: usize = 48;

/// Finds the first row of a table whose words a line has.
struct Table {
    /// Together these find any of the words, which most lines do not have.
    quick_searches: Vec<AhoCorasick>,
    words: AhoCorasick,
    /// For each word, its row's position and sign.
    signs: Vec<(usize, Sign)>,
}

impl Table {
    fn new<'a>(rows: impl Iterator<Item = &'a Row>) -> Self {
        let mut words = Vec::new();
        let mut signs = Vec::new();
        for (position, (row_words, sign)) in rows.enumerate() {
            words.extend_from_slice(row_words);
            signs.resize(words.len(), (position, *sign));
        }
        let search = |words, kind| {
            AhoCorasick::builder()
                .match_kind(kind)
                .build(words)
                .expect("the table is small")
        };
        Self {
            quick_searches: words
                .chunks(MAX_WORDS_IN_QUICK_SEARCH)
                .map(|some_words| search(some_words, MatchKind::LeftmostFirst))
                .collect(),
            words: search(&words, MatchKind::Standard),
            signs,
        }
    }

    fn find(&self, text: &str) -> Option<Sign> {
        if !self.quick_searches.iter().any(|search| search.is_match(text)) {
            return None;
        }
        let hits = self.words.find_overlapping_iter(text);
        let hits = hits.filter(|hit| is_meant(text, hit.start(), hit.end()));
        let (_, sign) = hits
            .map(|hit| self.signs[hit.pattern().as_usize()])
            .min_by_key(|(position, _)| *position)?;
        Some(sign)
    }
}

/// A number counts only as an error code, and not as a pid, a size or a part of an address.
fn is_meant(text: &str, start: usize, end: usize) -> bool {
    if !text[start..end].bytes().all(|byte| byte.is_ascii_digit()) {
        return true;
    }
    let before = text[..start].trim_end_matches([' ', ':', '=', '[']);
    let names_a_code = ["code", "Code", "code is", "result", "ret", "failed", "error"];
    names_a_code.iter().any(|words| before.ends_with(words))
        && !text[end..].starts_with(|next: char| next.is_ascii_alphanumeric())
}

/// The line up to its boilerplate.
pub fn without_boilerplate(text: &str) -> &str {
    static WORDS: LazyLock<AhoCorasick> =
        LazyLock::new(|| AhoCorasick::new(BOILERPLATE).expect("the list is small"));
    WORDS.find(text).map_or(text, |hit| &text[..hit.start()])
}

/// What an error line says.
pub fn of_error(text: &str) -> Option<Sign> {
    static TABLE: LazyLock<Table> = LazyLock::new(|| Table::new(IN_ERRORS.iter()));
    TABLE.find(text)
}

/// What the last line of a traceback says.
pub fn of_exception(text: &str) -> Option<Sign> {
    static TABLE: LazyLock<Table> = LazyLock::new(|| Table::new(IN_EXCEPTIONS.iter()));
    let own_sign = TABLE.find(text);
    // A driver quotes the error of its worker, and `MemoryError` is also the end of `OutOfMemoryError`.
    match own_sign {
        Some(Relay) => own_sign,
        Some(Fault(HostOutOfMemory, _)) if text.contains("CUDA out of memory") => None,
        _ => of_error(text).or(own_sign),
    }
}

impl Sign {
    pub fn event(self) -> Event {
        match self {
            Fatal(cause, meaning) => Event::fault(cause, meaning, true),
            Fault(cause, meaning) => Event::fault(cause, meaning, false),
            Waiting(stage) => Event::wait(stage, []),
            Relay => Event::Relay,
        }
    }
}
