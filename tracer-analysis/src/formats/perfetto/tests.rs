//! What a trace gives back when it is read: whole, cut off or damaged.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::*;
use crate::model::*;

const EPOCH: Time = 1_800_000_000 * SECOND;

fn name() -> impl Strategy<Value = Name> {
    prop_oneof!["[ab]", "\\PC{0,12}", Just("Host 1 \"x\"\n".to_string())].prop_map(Name::from)
}

fn track() -> impl Strategy<Value = Track> {
    prop_oneof![
        Just(Track::Health),
        (0..2u32, "[a ]{0,1}").prop_map(|(id, name)| Track::Thread {
            id,
            name: name.into()
        }),
        (0..2u32).prop_map(|id| Track::Stream { device: 3, id }),
        "(7 stream 1)?".prop_map(|name| Track::Communicator(name.into())),
    ]
}

fn value() -> impl Strategy<Value = Value> {
    prop_oneof![
        any::<i64>().prop_map(Value::Number),
        any::<u64>().prop_map(Value::Address),
        any::<bool>().prop_map(Value::Flag),
        name().prop_map(Value::Text),
    ]
}

prop_compose! {
    /// Times come from a narrow range, so that ties, overlaps and instants are common.
    fn slice()(
        category in proptest::sample::select(&Category::ALL[..]),
        (name, track) in (name(), track()),
        (start, length) in (0..40i64, 0..20i64),
        cause in option::of(any::<u32>()),
        (inferred, args) in (any::<[bool; 4]>(), vec(("k[a-c]", value()), 0..3)),
    ) -> Slice {
        let mut slice = Slice::new(category, name, track, EPOCH + start, EPOCH + start + length);
        slice.cause = cause;
        slice.inferred = Inferred { start: inferred[0], end: inferred[1], link: inferred[2], step: inferred[3] };
        slice.args = args.into_iter().map(|(key, value)| (key.into(), value)).collect();
        slice
    }
}

prop_compose! {
    fn step()(
        (number, partial) in (option::of(0..1000u64), any::<bool>()),
        device in option::of((0..9u64, option::of(EPOCH..EPOCH + 99))),
        mut slices in vec(slice(), 0..30),
        counter_values in vec((name(), EPOCH..EPOCH + 99, -1e9..1e9), 0..3),
    ) -> StepData {
        for (index, slice) in slices.iter_mut().enumerate() {
            slice.cause = slice.cause.and_then(|cause| cause.checked_rem(index as u32));
            // Equal slices could swap their arrows unnoticed.
            slice.set("serial".into(), index as u64);
        }
        let device = device.map(|(missing, busy_until)| DeviceCoverage { missing, busy_until });
        let counter_values = counter_values.into_iter().map(|(counter, time, value)| CounterValue { counter, time, value }).collect();
        StepData { step: number, start: 0, end: 0, partial, is_inferred: slices.len() % 2 == 1, device, slices, counter_values }
    }
}

/// Writes the steps in turn to two ranks, and returns the file with what reading it should give.
fn write(steps: Vec<StepData>) -> (Vec<u8>, Vec<TraceItem>) {
    let provenance = Provenance {
        tool_version: "1.2".into(),
        options: [("level".into(), "1".into())].into(),
    };
    let mut file = Vec::new();
    let mut writer = PerfettoWriter::new(&mut file, "attach", &provenance).unwrap();
    let mut expected = vec![TraceItem::Provenance(provenance)];
    let ranks = [0, 1].map(|rank| {
        let rank = Rank {
            rank,
            device: Some(rank),
            host: "node".into(),
            pid: 7,
            ..Rank::default()
        };
        let id = writer.add_rank(&rank, EPOCH + 5).unwrap();
        expected.push(TraceItem::Rank(id, rank));
        id
    });
    for (index, mut step) in steps.into_iter().enumerate() {
        step.start = EPOCH + 10 * index as Time;
        step.end = step.start + 10;
        writer.write_step(ranks[index % 2], &step).unwrap();
        writer.flush().unwrap();
        expected.push(TraceItem::Step(ranks[index % 2], step.normalized()));
    }
    let notice = Notice {
        span: Some((EPOCH, EPOCH + 9)),
        ..Notice::warning(NoticeKind::Other("of_a_later_release".into()), "text").with_advice("advice")
    };
    let outcome = CaptureOutcome {
        lost: [("probes".into(), 3)].into(),
        notices: vec![notice],
        ..CaptureOutcome::default()
    };
    writer.finish(&outcome).unwrap();
    drop(writer);
    expected.push(TraceItem::Outcome(outcome));
    (file, expected)
}

fn read(file: &[u8]) -> anyhow::Result<Vec<TraceItem>> {
    let normalize = |item| match item {
        TraceItem::Step(rank, step) => TraceItem::Step(rank, step.normalized()),
        other => other,
    };
    TraceReader::new(file).map(|item| item.map(normalize)).collect()
}

proptest! {
    #![proptest_config(crate::testing::seeded(200))]

    #[test]
    fn reading_gives_back_what_was_written(steps in vec(step(), 0..6)) {
        let (file, expected) = write(steps);
        prop_assert_eq!(read(&file).unwrap(), expected);
    }

    #[test]
    fn a_cut_off_file_gives_its_whole_steps_and_no_outcome(steps in vec(step(), 1..4), lost in 1..300usize) {
        let (file, expected) = write(steps);
        let items = read(&file[..file.len() - lost]).unwrap();
        prop_assert!(items.len() < expected.len());
        prop_assert_eq!(&items[..], &expected[..items.len()]);
    }

    #[test]
    fn a_damaged_file_gives_an_error_or_less_but_never_other_data(
        steps in vec(step(), 1..3),
        (at, flip) in (any::<prop::sample::Index>(), 1..=255u8),
    ) {
        let (mut file, expected) = write(steps);
        *at.get_mut(&mut file) ^= flip;
        for item in read(&file).unwrap_or_default() {
            prop_assert!(expected.contains(&item));
        }
    }
}

#[test]
fn other_files_are_refused() {
    for file in [&b""[..], b"{\"traceEvents\": []}", b"\x0a\x02\x50\x01"] {
        assert_eq!(
            read(file).unwrap_err().to_string(),
            "this is not a trace written by npu-trace"
        );
    }
}
