//! The pipe through which the parent tells the tracer that the command has ended, or that it should stop.

use std::fs::File;
use std::io::{self, Read, Write};

use nix::fcntl::OFlag;
use nix::unistd::pipe2;

const COMMAND_ENDED: u8 = b'e';
const STOP: u8 = b's';

/// The parent's end of the pipe. Sending never fails, because the job goes on even if the tracer has died.
pub(super) struct SignalSender {
    pipe: File,
}

/// The tracer's end of the pipe, with all that has come through it.
pub struct ParentSignals {
    pipe: File,
    /// The parent's pid. All processes of the job are under it.
    pub(super) pid: u32,
    pub(super) has_command_ended: bool,
    pub(super) stop_requests: usize,
}

/// The parent calls this before it forks the tracer.
pub(super) fn open() -> io::Result<(SignalSender, ParentSignals)> {
    let (reader, writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
    let sender = SignalSender { pipe: writer.into() };
    let signals = ParentSignals {
        pipe: reader.into(),
        pid: std::process::id(),
        has_command_ended: false,
        stop_requests: 0,
    };
    Ok((sender, signals))
}

impl SignalSender {
    pub fn send_command_ended(&mut self) {
        let _ = self.pipe.write(&[COMMAND_ENDED]);
    }

    pub fn send_stop(&mut self) {
        let _ = self.pipe.write(&[STOP]);
    }
}

impl ParentSignals {
    /// Takes in one message, if there is one. It never blocks.
    pub(super) fn receive(&mut self) {
        let mut message = [0];
        match self.pipe.read(&mut message) {
            // The parent has died. That is one request to stop, however often the end of the pipe is read.
            Ok(0) => self.stop_requests = self.stop_requests.max(1),
            Ok(_) if message == [COMMAND_ENDED] => self.has_command_ended = true,
            Ok(_) => self.stop_requests += 1,
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stop_is_counted_and_the_end_of_the_command_is_not_one() {
        let (mut sender, mut signals) = open().unwrap();
        sender.send_command_ended();
        sender.send_stop();
        sender.send_stop();
        for _ in 0..5 {
            signals.receive();
        }
        assert!(signals.has_command_ended);
        assert_eq!(signals.stop_requests, 2);
    }

    #[test]
    fn the_death_of_the_parent_is_one_stop() {
        let (_sender, mut signals) = open().unwrap();
        // It reads like a pipe whose writer has gone. A real one could be held open by another test's fork.
        signals.pipe = File::open("/dev/null").unwrap();
        signals.receive();
        signals.receive();
        assert_eq!(signals.stop_requests, 1);
    }
}
