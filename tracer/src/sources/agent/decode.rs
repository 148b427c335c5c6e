//! Turns MSPTI's records into events. They come from the job, so any bytes must be harmless.

use tracer_analysis::model::event::{
    Api, CollectiveDetails, Edge, Event, Marker, MarkerTrack, Work, WorkKind,
};
use tracer_analysis::model::{Name, Names, name};
use tracer_common::ring::{Record, kind};

use super::records::RawRecord;
use crate::os::Clock;

/// After a larger batch, the memory for more kernels than these is given back.
const USUAL_BATCH: usize = 2048;

/// The decoder of the agent's records. It keeps one copy of each name that it has seen.
#[derive(Default)]
pub struct Decoder {
    names: Names,
    /// It is empty between two calls, and is kept for its memory.
    works: Vec<Work>,
}

impl Decoder {
    /// Emits the events of MSPTI's records. The device's work comes last, in the order in which it ran.
    pub fn decode<'a>(
        &mut self,
        records: impl Iterator<Item = RawRecord<'a>>,
        clock: &Clock,
        mut emit: impl FnMut(Event),
    ) {
        for RawRecord { header, texts, .. } in records {
            let texts = texts.map(|text| match text {
                [] => name!(""),
                _ => self.names.get(text),
            });
            match event(&header, texts, clock) {
                Some(Event::Work(work)) => self.works.push(work),
                Some(other) => emit(other),
                None => {}
            }
        }
        self.works.sort_by_key(|work| work.start);
        for work in self.works.drain(..) {
            emit(Event::Work(work));
        }
        self.works.shrink_to(USUAL_BATCH);
    }
}

/// The event of one record and its three texts. What the second and third text mean depends on the record's kind.
fn event(record: &Record, [name, second, third]: [Name; 3], clock: &Clock) -> Option<Event> {
    let &Record {
        id,
        count,
        location: [device, stream],
        detail,
        ..
    } = record;
    let start = clock.of_wall(record.start);
    let end = clock.of_wall(record.end.max(record.start));
    // A host record has its thread where a device record has its stream.
    let tid = stream;
    let kind = match record.kind {
        kind::KERNEL => WorkKind::Kernel { kernel_type: second },
        kind::COMMUNICATION => WorkKind::Collective(Box::new(CollectiveDetails {
            communicator: second,
            algorithm: third,
            data_type: detail as u32,
            count,
        })),
        kind::API | kind::RUNTIME_API => {
            return Some(Event::Api(Api {
                is_runtime: record.kind == kind::RUNTIME_API,
                name,
                tid,
                start,
                end,
                id,
            }));
        }
        kind::MARKER => {
            let edge = marker_edge(detail)?;
            let place = if count == 0 {
                MarkerTrack::Thread(tid)
            } else {
                MarkerTrack::Stream { device, id: stream }
            };
            return Some(Event::Marker(Marker {
                id,
                time: start,
                edge,
                place,
                name,
                domain: second,
            }));
        }
        _ => return None,
    };
    Some(Event::Work(Work {
        name,
        device,
        stream,
        start,
        end,
        id,
        kind,
    }))
}

/// Reads MSPTI's `msptiActivityFlag`. The three higher flags are the same edges, of a marker that has a stream.
fn marker_edge(flag: u64) -> Option<Edge> {
    match flag {
        1 | 8 => Some(Edge::Instant),
        2 | 16 => Some(Edge::Start),
        4 | 32 => Some(Edge::End),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use tracer_analysis::model::{SECOND, Time};
    use zerocopy::IntoBytes;

    use super::super::records::split;
    use super::*;

    const NOW: Time = 1_800_000_000 * SECOND;

    fn record() -> impl Strategy<Value = Vec<u8>> {
        let number = || prop_oneof![0..9u64, any::<u64>()];
        let time = || prop_oneof![4 => NOW as u64..(NOW + 2 * SECOND) as u64, 1 => any::<u64>()];
        let kind = prop::sample::select(&[1u16, 2, 3, 9, 12, 29, 30, 31, 77][..]);
        let name =
            prop::sample::select(&["Launch", "hcom_x", "ModelExecute", "Optimizer.step", "\u{1b}", ""][..]);
        (
            kind,
            name,
            [time(), time()],
            [number(), number(), number()],
            [0..2u32, 0..2u32],
        )
            .prop_map(|(kind, name, [start, end], [id, count, detail], place)| {
                let record = Record {
                    kind,
                    text_bytes: [name.len() as u16, 0, 0],
                    start,
                    end,
                    id,
                    count,
                    location: place,
                    detail,
                };
                [record.as_bytes(), name.as_bytes()].concat()
            })
    }

    fn decode(bytes: &[u8]) -> Vec<Event> {
        let mut events = Vec::new();
        Decoder::default().decode(split(bytes), &Clock::start(), |event| events.push(event));
        events
    }

    #[test]
    fn device_work_follows_the_host_calls_and_is_sorted_by_start() {
        let record = |kind, start| Record {
            kind,
            text_bytes: [0; 3],
            start,
            end: start + 1,
            id: 0,
            count: 0,
            location: [0, 0],
            detail: 0,
        };
        let records = [
            record(kind::KERNEL, 20),
            record(kind::KERNEL, 10),
            record(kind::API, 30),
        ];

        let events = decode(records.as_bytes());
        let [Event::Api(_), Event::Work(first), Event::Work(second)] = &events[..] else {
            panic!("{events:?}");
        };
        assert_eq!([first.start, second.start], [10, 20]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn whatever_the_job_writes_no_event_ends_before_it_starts(
            records in vec(prop_oneof![30 => record(), 1 => vec(any::<u8>(), 0..80)], 0..80),
        ) {
            for event in decode(&records.concat()) {
                match event {
                    Event::Work(work) => prop_assert!(0 <= work.start && work.start <= work.end),
                    Event::Api(call) => prop_assert!(0 <= call.start && call.start <= call.end),
                    _ => {}
                }
            }
        }
    }
}
