//! Gives the assembler random events of the kinds that the agent reports. They come from the job, so any must
//! be harmless.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tracer_analysis::analysis::Breakdown;
use tracer_analysis::model::event::{
    Api, CollectiveDetails, Edge, Entry, Event, ExitSeen, Marker, MarkerTrack, ProbeRole, Work, WorkKind,
};
use tracer_analysis::model::{Name, SECOND, StepRule, Time};

use super::{Assembler, Watermarks, WindowLength, WindowSpec};
use crate::os::Clock;

const WINDOW_START: Time = 1_800_000_000 * SECOND;
const WINDOW_LENGTH: Time = 2 * SECOND;

/// The values from which an event of any kind is made.
#[derive(Clone, Debug)]
struct Fields {
    name: Name,
    start: Time,
    end: Time,
    id: u64,
    count: u64,
    data_type: u32,
    device: u32,
    /// The id of a thread, or of a stream.
    track: u32,
}

fn fields() -> impl Strategy<Value = Fields> {
    let number = || prop_oneof![0..9u64, any::<u64>()];
    let in_window = WINDOW_START as u64..(WINDOW_START + WINDOW_LENGTH) as u64;
    let wall_time = || prop_oneof![4 => in_window.clone(), 1 => any::<u64>()];
    let name = select(&["Launch", "hcom_x", "ModelExecute", "Optimizer.step", "\u{1b}", ""][..]);
    let clock = Clock::start();
    (
        name,
        [wall_time(), wall_time()],
        [number(), number(), number()],
        [0..2u32, 0..2u32],
    )
        .prop_map(
            move |(name, [start, end], [id, count, data_type], [device, track])| Fields {
                name: Name::new(name),
                start: clock.of_wall(start),
                end: clock.of_wall(end.max(start)),
                id,
                count,
                data_type: data_type as u32,
                device,
                track,
            },
        )
}

fn work(fields: Fields, is_kernel: bool) -> Event {
    let Fields {
        name,
        start,
        end,
        id,
        count,
        data_type,
        device,
        track,
    } = fields;
    let kind = if is_kernel {
        WorkKind::Kernel {
            kernel_type: "".into(),
        }
    } else {
        WorkKind::Collective(Box::new(CollectiveDetails {
            communicator: "".into(),
            algorithm: "".into(),
            data_type,
            count,
        }))
    };
    Event::Work(Work {
        name,
        device,
        stream: track,
        start,
        end,
        id,
        kind,
    })
}

fn host_record(fields: Fields, is_runtime: bool) -> Event {
    let Fields {
        name,
        start,
        end,
        id,
        track,
        ..
    } = fields;
    Event::Api(Api {
        is_runtime,
        name,
        tid: track,
        start,
        end,
        id,
    })
}

fn framework_entry(fields: Fields, role: ProbeRole) -> Event {
    let exit = if role == ProbeRole::RangeOpen {
        ExitSeen::Usually
    } else {
        ExitSeen::Never
    };
    Event::Entry(Entry::unprobed(
        role,
        fields.name,
        fields.track,
        fields.start,
        exit,
    ))
}

fn marker(fields: Fields, edge: Edge, is_on_host: bool) -> Event {
    let Fields {
        name,
        start,
        id,
        device,
        track,
        ..
    } = fields;
    let place = if is_on_host {
        MarkerTrack::Thread(track)
    } else {
        MarkerTrack::Stream { device, id: track }
    };
    Event::Marker(Marker {
        id,
        time: start,
        edge,
        place,
        name,
        domain: "".into(),
    })
}

fn event() -> impl Strategy<Value = Event> {
    let role = select(&[ProbeRole::RangeOpen, ProbeRole::RangeClose, ProbeRole::Backward][..]);
    let edge = select(&[Edge::Instant, Edge::Start, Edge::End][..]);
    prop_oneof![
        2 => (fields(), any::<bool>()).prop_map(|(fields, is_kernel)| work(fields, is_kernel)),
        2 => (fields(), any::<bool>()).prop_map(|(fields, is_runtime)| host_record(fields, is_runtime)),
        3 => (fields(), role).prop_map(|(fields, role)| framework_entry(fields, role)),
        1 => (fields(), edge, any::<bool>()).prop_map(|(fields, edge, on_host)| marker(fields, edge, on_host)),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded(500))]

    #[test]
    fn any_events_from_the_job_give_consistent_steps(events in vec(event(), 0..80), by_order in any::<bool>()) {
        let window = WindowSpec { first_step: 0, length: WindowLength::Time(WINDOW_LENGTH) };
        let mut assembler = Assembler::new(StepRule::Optimizer, window, WINDOW_START);
        if by_order {
            assembler.pair_by_order();
        }
        assembler.device_started(WINDOW_START, 2);
        assembler.count_from(WINDOW_START);
        for event in events {
            assembler.push(event);
        }
        let long_after = WINDOW_START + 9 * SECOND;
        let watermarks = Watermarks { probes: long_after, mspti: long_after };
        assembler.advance(watermarks);
        let mut steps: Vec<_> = std::iter::from_fn(|| assembler.take_ready(watermarks)).collect();
        assembler.finish();
        steps.extend(std::iter::from_fn(|| assembler.take_finished()));

        prop_assert_eq!(steps.iter().map(|step| step.end - step.start).sum::<Time>(), WINDOW_LENGTH);
        for step in steps {
            prop_assert!(Breakdown::of(&step).idle.is_none_or(|idle| idle >= 0));
            for slice in &step.slices {
                prop_assert!(slice.start <= slice.end);
                prop_assert!(slice.cause.is_none_or(|cause| (cause as usize) < step.slices.len()));
            }
        }
    }
}
