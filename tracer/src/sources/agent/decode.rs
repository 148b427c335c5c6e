//! Turns the ring's bytes into events. They come from the job, so any bytes must be harmless.

use tracer_analysis::model::event::{Api, Edge, Entry, Event, ExitSeen, Marker, Place, Role, Work, WorkKind};
use tracer_analysis::model::{Name, Names, Time, name};
use tracer_common::ring::{Record, kind};
use zerocopy::FromBytes;

use crate::os::Clock;

#[derive(Default)]
pub struct Decoder {
    names: Names,
}

impl Decoder {
    /// The device's work comes last, in the order in which it ran.
    pub fn decode(&mut self, mut bytes: &[u8], clock: &Clock, mut emit: impl FnMut(Event)) {
        let mut works = Vec::new();
        while let Ok((record, rest)) = Record::read_from_prefix(bytes) {
            bytes = rest;
            let mut texts = [const { name!("") }; 3];
            for (text, length) in texts
                .iter_mut()
                .zip(record.text_bytes)
                .filter(|(_, length)| *length > 0)
            {
                *text = self.names.get(
                    bytes
                        .split_off(..bytes.len().min(length.into()))
                        .unwrap_or_default(),
                );
            }
            match event(&record, texts, clock) {
                Some(Event::Work(work)) => works.push(work),
                other => other.into_iter().for_each(&mut emit),
            }
        }
        works.sort_by_key(|work| work.start);
        works.into_iter().map(Event::Work).for_each(emit);
    }
}

fn event(record: &Record, [name, second, third]: [Name; 3], clock: &Clock) -> Option<Event> {
    let &Record {
        id,
        count,
        place: [device, stream],
        detail,
        ..
    } = record;
    let (start, end, tid) = (
        clock.of_wall(record.start),
        clock.of_wall(record.end.max(record.start)),
        stream,
    );
    let kind = match record.kind {
        kind::KERNEL => WorkKind::Kernel { kernel_type: second },
        kind::COMMUNICATION => WorkKind::Collective {
            communicator: second,
            algorithm: third,
            data_type: detail as u32,
            count,
        },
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
        kind::RANGE_OPEN => return Some(framework_entry(Role::RangeOpen, name, tid, start)),
        kind::RANGE_CLOSE => return Some(framework_entry(Role::RangeClose, name, tid, start)),
        kind::BACKWARD => return Some(framework_entry(Role::Backward, "backward".into(), tid, start)),
        kind::MARKER => {
            // The higher flags are the same edges of a marker that has a stream.
            let edge = match detail {
                1 | 8 => Edge::Instant,
                2 | 16 => Edge::Start,
                4 | 32 => Edge::End,
                _ => return None,
            };
            let place = if count == 0 {
                Place::Thread(tid)
            } else {
                Place::Stream { device, id: stream }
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

/// What a probe on torch's function would have reported.
fn framework_entry(role: Role, name: Name, tid: u32, time: Time) -> Event {
    let exit = if role == Role::RangeOpen {
        ExitSeen::Usually
    } else {
        ExitSeen::Never
    };
    Event::Entry(Entry::unprobed(role, name, tid, time, exit))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::capture::assemble::{Assembler, Watermarks, WindowLength, WindowSpec};
    use tracer_analysis::analysis::Breakdown;
    use tracer_analysis::model::SECOND;
    use tracer_analysis::model::StepRule;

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
                    place,
                    detail,
                };
                [record.as_bytes(), name.as_bytes()].concat()
            })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn whatever_the_job_writes_gives_units_that_hold_together(
            records in vec(prop_oneof![30 => record(), 1 => vec(any::<u8>(), 0..80)], 0..80),
            by_order in any::<bool>(),
        ) {
            let extent = WindowSpec { first_step: 0, length: WindowLength::Time(2 * SECOND) };
            let mut assembler = Assembler::new(StepRule::Optimizer, extent, NOW);
            if by_order {
                assembler.pair_by_order();
            }
            assembler.device_started(NOW, 2);
            assembler.count_from(NOW);
            Decoder::default().decode(&records.concat(), &Clock::start(), |event| assembler.push(event));
            let mut units = assembler.advance(Watermarks { probes: NOW + 9 * SECOND, mspti: NOW + 9 * SECOND });
            assembler.finish();
            units.extend(std::iter::from_fn(|| assembler.take_finished()));

            prop_assert_eq!(units.iter().map(|unit| unit.end - unit.start).sum::<Time>(), 2 * SECOND);
            for unit in units {
                prop_assert!(Breakdown::of(&unit).idle.is_none_or(|idle| idle >= 0));
                for slice in &unit.slices {
                    prop_assert!(slice.start <= slice.end);
                    prop_assert!(slice.cause.is_none_or(|cause| (cause as usize) < unit.slices.len()));
                }
            }
        }
    }
}
