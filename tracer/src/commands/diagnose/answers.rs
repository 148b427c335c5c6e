//! Collects the replies of a request on many hosts.

use anyhow::Result;
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind};

use crate::hosts::{HostEvent, Session};
use crate::target::Trainer;
use crate::worker::Request;

/// Passes on each reply with the index of its host, and returns a notice for each host that has failed or is too slow.
///
/// `trainers` are those with which the session was started.
pub fn collect<R: Request>(
    session: &mut Session<R>,
    trainers: &[Trainer],
    mut on_reply: impl FnMut(usize, R::Reply) -> Result<()>,
) -> Vec<Notice> {
    session.give_up_slow_hosts();
    let mut notices = Vec::new();
    let mut has_failed = vec![false; session.hosts.len()];
    while let Some((index, event)) = session.receive() {
        let error = match event {
            _ if has_failed[index] => continue,
            HostEvent::Reply(reply) => match on_reply(index, reply) {
                Ok(()) => continue,
                Err(error) => Diagnostic::of(&error),
            },
            HostEvent::Failed(error) => error,
            HostEvent::Done => continue,
        };
        has_failed[index] = true;
        let host = &session.hosts[index];
        let ranks = host.trainers.iter().map(|index| trainers[*index].rank.rank);
        notices.push(Notice::warning(NoticeKind::HostFailed, error.prefixed(&host.name)).for_ranks(ranks));
    }
    notices
}
