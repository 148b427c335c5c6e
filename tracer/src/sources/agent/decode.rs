//! Turns the ring's bytes into events. They come from the job, so any bytes must be harmless.

use tracer_common::ring::{Record, kind};
use zerocopy::FromBytes;

use crate::sources::Clock;
use crate::timeline::event::{Api, Edge, Event, Marker, Place, Work, WorkKind};
use crate::timeline::{Name, Names};

#[derive(Default)]
pub struct Decoder {
    names: Names,
}

impl Decoder {
    pub fn decode(&mut self, mut bytes: &[u8], clock: &Clock, mut emit: impl FnMut(Event)) {
        while let Ok((record, rest)) = Record::read_from_prefix(bytes) {
            bytes = rest;
            let mut texts = [const { Name::Static("") }; 3];
            for (text, length) in texts.iter_mut().zip(record.text_bytes).filter(|(_, length)| *length > 0) {
                let Some(text_bytes) = bytes.split_off(..usize::from(length)) else { return };
                *text = self.names.get(text_bytes);
            }
            event(&record, texts, clock).into_iter().for_each(&mut emit);
        }
    }
}

fn event(record: &Record, [name, second, third]: [Name; 3], clock: &Clock) -> Option<Event> {
    let &Record { id, count, place: [device, stream], detail, .. } = record;
    let (start, end, tid) =
        (clock.of_wall(record.start), clock.of_wall(record.end.max(record.start)), stream);
    let kind = match record.kind {
        kind::KERNEL => WorkKind::Kernel { kernel_type: second },
        kind::COMMUNICATION => {
            WorkKind::Collective { communicator: second, algorithm: third, data_type: detail as u32, count }
        }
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
            // The higher flags are the same edges of a marker that has a stream.
            let edge = match detail {
                1 | 8 => Edge::Instant,
                2 | 16 => Edge::Start,
                4 | 32 => Edge::End,
                _ => return None,
            };
            let place = if count == 0 { Place::Thread(tid) } else { Place::Stream { device, id: stream } };
            return Some(Event::Marker(Marker { id, time: start, edge, place, name, domain: second }));
        }
        _ => return None,
    };
    Some(Event::Work(Work { name, device, stream, start, end, id, kind }))
}
