//! Reads from its Python stacks whether a process of an engine has work, waits for work, or waits for another process.
//!
//! The patterns of all engines apply, because one engine runs inside another, such as vLLM in an actor of Ray.

use tracer_analysis::model::snapshot::EngineState;
use tracer_analysis::model::{Frame, Role};

use super::stacks::PythonReader;
use crate::target::Process;
use crate::target::engines::{CallPattern, StackPatterns, catalogue};

/// The files of Python's own queues and pipes, and those of ZeroMQ.
const QUEUE_FILES: [&str; 5] = [
    "/queue.py",
    "/multiprocessing/queues.py",
    "/multiprocessing/connection.py",
    "/zmq/sugar/socket.py",
    "/zmq/sugar/poll.py",
];
/// An event loop has nothing to do if its innermost frame is in one of these.
const EVENT_LOOP_FILES: [&str; 4] = [
    "/selectors.py",
    "/asyncio/base_events.py",
    "/asyncio/runners.py",
    "/uvloop/__init__.py",
];

/// The thread that does a process's work for its engine.
pub struct EngineThread {
    /// The thread's id as the job sees it.
    pub inner_tid: u32,
    /// It is `None` where no pattern matches.
    pub state: Option<EngineState>,
}

impl EngineThread {
    /// The main thread, unless another one has work and it has none. Returns `None` if no stack can be read.
    pub fn find(python: &mut PythonReader, process: &Process, role: &Role) -> Option<Self> {
        let mut threads = Vec::new();
        for (inner_tid, address) in python.threads() {
            let stack = python.stack(address).unwrap_or_default();
            let is_main = inner_tid == process.inner_pid();
            let state = state_of(&stack, role);
            let has_work = matches!(state, Some(EngineState::Working | EngineState::Waiting));
            // A thread that is not under a function of `works` only serves the others, whatever it waits for.
            if is_main || depth_of(|patterns| &patterns.works, &stack).is_some() {
                let order = (has_work, state.is_some(), is_main, stack.len());
                threads.push((order, Self { inner_tid, state }));
            }
        }
        let (_, thread) = threads.into_iter().max_by_key(|(order, _)| *order)?;
        Some(thread)
    }
}

/// The role of a rank whose stack shows that it is a server's worker, although it has no title that says so.
///
/// Old releases set no title. Nor can setproctitle, once the first variable of the environment has been changed.
pub fn role_by_stack(main_stack: &[Frame]) -> Option<Role> {
    let engine = catalogue().engines.iter().find(|engine| {
        let is_in_loop = |frame: &Frame| {
            engine
                .step
                .loop_files
                .iter()
                .any(|file| frame.file.ends_with(file))
        };
        !engine.stack.idle.is_empty() && main_stack.iter().any(is_in_loop)
    })?;
    Some(Role {
        engine: engine.name.clone(),
        name: "worker".into(),
        is_server: true,
        ..Role::default()
    })
}

/// The innermost place that a pattern describes decides, except that a wait for work is also a wait on a queue.
pub fn state_of(stack: &[Frame], role: &Role) -> Option<EngineState> {
    let depth = |list| depth_of(list, stack);
    let idle = depth(|patterns| &patterns.idle);
    let works = depth(|patterns| &patterns.works);
    let places = [
        (idle, EngineState::Idle),
        (
            depth(|patterns| &patterns.waits).filter(|_| idle.is_none()),
            EngineState::Waiting,
        ),
        (works, EngineState::Working),
        (depth(|patterns| &patterns.polls), EngineState::Polling),
    ];
    let found = places
        .into_iter()
        .filter_map(|(depth, state)| Some((depth?, state)));
    match found.min_by_key(|(depth, _)| *depth) {
        Some((_, state)) => Some(state),
        None => (is_in_event_loop(stack) || (role.is_server && reads_queue_in_main_loop(stack)))
            .then_some(EngineState::Idle),
    }
}

fn depth_of(list: fn(&StackPatterns) -> &Vec<CallPattern>, stack: &[Frame]) -> Option<usize> {
    let patterns = catalogue().engines.iter().flat_map(|engine| list(&engine.stack));
    patterns.filter_map(|pattern| pattern.depth_in(stack)).min()
}

fn is_in(frame: &Frame, files: &[&str]) -> bool {
    files.iter().any(|file| frame.file.ends_with(file))
}

fn is_in_event_loop(stack: &[Frame]) -> bool {
    let mut callers = stack
        .iter()
        .skip_while(|frame| frame.file.ends_with(EVENT_LOOP_FILES[0]));
    callers
        .next()
        .is_some_and(|frame| is_in(frame, &EVENT_LOOP_FILES))
}

/// Whether the outermost of the job's own functions reads a queue itself. This holds for any engine's worker.
fn reads_queue_in_main_loop(stack: &[Frame]) -> bool {
    let is_own_function = |frame: &&Frame| frame.is_user_code() && &*frame.function != "<module>";
    let called = stack.iter().take_while(|frame| !frame.is_user_code()).last();
    let is_read = |frame: &Frame| {
        is_in(frame, &QUEUE_FILES)
            && ["get", "recv", "poll"]
                .iter()
                .any(|name| frame.bare_function().starts_with(name))
    };
    stack.iter().filter(is_own_function).count() <= 1 && called.is_some_and(is_read)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `calls` are `FILE:FUNCTION`, with the outermost first. A file that begins with a slash is Python's own.
    fn state(calls: &str) -> String {
        let frame = |call: &str| {
            let (file, function) = call.split_once(':').unwrap();
            let folder = if file.starts_with('/') {
                "/lib/python3.11"
            } else {
                "/lib/python3.11/site-packages/"
            };
            Frame {
                function: function.into(),
                file: format!("{folder}{file}").into(),
                line: Some(1),
            }
        };
        let role = Role {
            is_server: true,
            ..Role::default()
        };
        let stack: Vec<Frame> = calls.rsplit(' ').map(frame).collect();
        state_of(&stack, &role).map_or("unknown".into(), |state| format!("{state:?}"))
    }

    #[test]
    fn vllms_queue_is_a_wait_for_work_only_in_the_workers_loop() {
        let queue = "shm_broadcast.py:MessageQueue.dequeue shm_broadcast.py:MessageQueue.acquire_read";
        assert_eq!(
            state(&format!("a.py:WorkerProc.worker_busy_loop {queue}")),
            "Idle"
        );
        assert_eq!(
            state(&format!("a.py:worker_busy_loop a.py:broadcast_object {queue}")),
            "Waiting"
        );
        assert_eq!(
            state("a.py:worker_busy_loop a.py:execute_model /queue.py:get"),
            "Working"
        );
        assert_eq!(
            state("core.py:_process_input_queue /queue.py:get /threading.py:wait"),
            "Idle"
        );
        assert_eq!(
            state("core.py:_process_input_queue core.py:_handle_client_request"),
            "Working"
        );
    }

    #[test]
    fn sglang_polls_until_it_has_a_batch_and_mindie_reads_a_queue() {
        assert_eq!(
            state("managers/scheduler.py:event_loop_overlap a.py:broadcast_pyobj"),
            "Polling"
        );
        assert_eq!(
            state("managers/scheduler.py:event_loop_overlap managers/scheduler.py:run_batch"),
            "Working"
        );
        assert_eq!(
            state("request_router.py:do_inference /queue.py:get /threading.py:wait"),
            "Idle"
        );
        assert_eq!(
            state("request_router.py:do_inference router_impl.py:execute"),
            "Working"
        );
    }

    #[test]
    fn an_unknown_worker_is_idle_only_where_its_main_loop_reads_a_queue() {
        let read = "/multiprocessing/connection.py:recv /multiprocessing/connection.py:_recv";
        assert_eq!(state(&format!("a.py:<module> a.py:serve {read}")), "Idle");
        assert_eq!(state(&format!("a.py:serve a.py:forward {read}")), "unknown");
        assert_eq!(state("a.py:serve /multiprocessing/connection.py:send"), "unknown");
    }

    #[test]
    fn an_event_loop_is_idle_only_between_its_tasks() {
        let event_loop = "a.py:main a.py:serve /asyncio/base_events.py:_run_once";
        assert_eq!(state(&format!("{event_loop} /selectors.py:select")), "Idle");
        assert_eq!(
            state(&format!(
                "{event_loop} a.py:handle /subprocess.py:run /selectors.py:select"
            )),
            "unknown"
        );
    }
}
