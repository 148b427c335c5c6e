//! Keeps all that an assembler is to be told, and tells it later in the same order.

use std::collections::VecDeque;
use std::{io, mem};

use borsh::{BorshDeserialize, BorshSerialize};
use tracer_analysis::model::event::{Event, Loss, LossSource};
use tracer_analysis::model::{SECOND, StepData, Time};

use super::spool::Spool;
use crate::capture::assemble::{Assembler, Watermarks};
use crate::os::Clock;
use crate::sources::agent::{Decoder, RecordPacker, Records};

/// One thing that the assembler is to be told.
enum Entry {
    /// Events that are not from the agent, in Borsh.
    Events(Batch),
    /// The agent's records, packed, with the clock that their times are converted by.
    Records(Batch, Clock),
    Advance(Watermarks),
    /// The steps that an advance has made ready.
    TakeReady(Watermarks),
    Change(Box<dyn Fn(&mut Assembler)>),
}

/// The next bytes of the spool.
#[derive(Clone, Copy)]
struct Batch {
    length: usize,
    /// How many events or records they hold.
    count: u64,
}

/// What an assembler has not been told yet.
pub struct Journal {
    entries: VecDeque<Entry>,
    pub spool: Spool,
    packer: RecordPacker,
    /// The newest events, which are in no entry yet.
    open_events: Vec<u8>,
    open_event_count: u64,
    /// The bytes of the batch that is being packed or replayed.
    batch_bytes: Vec<u8>,
    /// The time that the replay has reached.
    replayed_until: Time,
}

/// The result of replaying one entry.
#[derive(Default)]
pub struct Replayed {
    pub step: Option<StepData>,
    pub record_count: u64,
}

impl Journal {
    pub fn new(spool: Spool, now: Time) -> Self {
        Self {
            entries: VecDeque::new(),
            spool,
            packer: RecordPacker::default(),
            open_events: Vec::new(),
            open_event_count: 0,
            batch_bytes: Vec::new(),
            replayed_until: now,
        }
    }

    pub fn add_event(&mut self, event: &Event) {
        event
            .serialize(&mut self.open_events)
            .expect("writing to memory cannot fail");
        self.open_event_count += 1;
    }

    pub fn add_records(&mut self, records: Records, clock: Clock) {
        self.batch_bytes.clear();
        self.packer.pack(records.bytes, &mut self.batch_bytes);
        let batch = Batch {
            length: self.batch_bytes.len(),
            count: records.count,
        };
        self.add(Entry::Records(batch, clock));
        self.spool.push(&self.batch_bytes);
    }

    pub fn add_advance(&mut self, watermarks: Watermarks) {
        self.add(Entry::Advance(watermarks));
    }

    pub fn add_change(&mut self, change: impl Fn(&mut Assembler) + 'static) {
        self.add(Entry::Change(Box::new(change)));
    }

    fn add(&mut self, entry: Entry) {
        self.close_events();
        self.entries.push_back(entry);
    }

    fn close_events(&mut self) {
        if self.open_event_count > 0 {
            self.entries.push_back(Entry::Events(Batch {
                length: self.open_events.len(),
                count: mem::take(&mut self.open_event_count),
            }));
            self.spool.push(&self.open_events);
            self.open_events.clear();
        }
    }

    /// Tells the assembler the oldest entry. Returns `None` if there is none.
    ///
    /// What cannot be read back from the disk is counted as lost.
    pub fn replay_next(&mut self, assembler: &mut Assembler, decoder: &mut Decoder) -> Option<Replayed> {
        self.close_events();
        let mut replayed = Replayed::default();
        match self.entries.pop_front()? {
            Entry::Events(batch) => {
                if self.replay_events(batch, assembler).is_err() {
                    assembler.push(self.loss(LossSource::Probes, batch));
                }
            }
            Entry::Records(batch, clock) => {
                match self.read(batch) {
                    Ok(()) => {
                        let records = self.packer.unpack(&self.batch_bytes);
                        decoder.decode(records, &clock, |event| assembler.push(event));
                    }
                    Err(_) => assembler.push(self.loss(LossSource::Agent, batch)),
                }
                replayed.record_count = batch.count;
            }
            Entry::Advance(watermarks) => {
                self.replayed_until = watermarks.probes;
                assembler.advance(watermarks);
                self.entries.push_front(Entry::TakeReady(watermarks));
            }
            Entry::TakeReady(watermarks) => {
                replayed.step = assembler.take_ready(watermarks);
                if replayed.step.is_some() {
                    self.entries.push_front(Entry::TakeReady(watermarks));
                }
            }
            Entry::Change(change) => change(assembler),
        }
        Some(replayed)
    }

    fn replay_events(&mut self, batch: Batch, assembler: &mut Assembler) -> io::Result<()> {
        self.read(batch)?;
        let mut bytes = &self.batch_bytes[..];
        while !bytes.is_empty() {
            assembler.push(Event::deserialize(&mut bytes)?);
        }
        Ok(())
    }

    /// Fills `batch_bytes`.
    fn read(&mut self, batch: Batch) -> io::Result<()> {
        self.batch_bytes.resize(batch.length, 0);
        self.spool.pop_into(&mut self.batch_bytes)
    }

    fn loss(&self, source: LossSource, batch: Batch) -> Event {
        Event::Loss(Loss {
            source,
            count: batch.count,
            from: self.replayed_until - SECOND,
            to: self.replayed_until + SECOND,
        })
    }
}
