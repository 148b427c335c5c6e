//! The tracers that are connected, and which records each of them gets.

use tracer_common::ring::kind;

use crate::response::Response;
use crate::ring::Ring;
use crate::socket::Sender;

const MAX_CLIENTS: usize = 8;

/// One tracer that has opened a ring.
pub struct Client {
    pub tracer: Sender,
    pub ring: Ring,
    /// Bit N is set for each kind N of record that the tracer gets.
    pub kinds: u32,
    /// MSPTI ends for this tracer once the device has left this many launches unanswered.
    pub max_lost_launches: u64,
}

impl Client {
    pub fn uses_mspti(&self) -> bool {
        self.kinds & !kind::RANGES != 0
    }

    pub fn uses_ranges(&self) -> bool {
        self.kinds & kind::RANGES != 0
    }

    /// The tracer gets no more of MSPTI's records. It still gets torch's ranges.
    pub fn remove_mspti_kinds(&mut self) {
        self.kinds &= kind::RANGES;
    }

    /// Ends MSPTI for a tracer that did not ask for that, and tells it why.
    pub fn end_mspti(&mut self, reason: &Response) {
        self.remove_mspti_kinds();
        reason.send_to(self.tracer);
    }
}

/// A table of fixed size with all clients. Each is known by its socket.
pub struct Clients {
    slots: [Option<Client>; MAX_CLIENTS],
}

impl Clients {
    pub const EMPTY: Self = Self {
        slots: [const { None }; MAX_CLIENTS],
    };

    pub fn iter(&self) -> impl Iterator<Item = &Client> {
        self.slots.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Client> {
        self.slots.iter_mut().flatten()
    }

    pub fn get_mut(&mut self, tracer: Sender) -> Option<&mut Client> {
        self.iter_mut().find(|client| client.tracer == tracer)
    }

    pub fn free_slot(&mut self) -> Option<&mut Option<Client>> {
        self.slots.iter_mut().find(|slot| slot.is_none())
    }

    pub fn remove(&mut self, tracer: Sender) {
        for slot in &mut self.slots {
            slot.take_if(|client| client.tracer == tracer);
        }
    }

    /// MSPTI's kinds that any client gets, as a set of bits.
    pub fn mspti_kinds(&self) -> u32 {
        let all_kinds = self.iter().fold(0, |kinds, client| kinds | client.kinds);
        all_kinds & !kind::RANGES
    }
}
