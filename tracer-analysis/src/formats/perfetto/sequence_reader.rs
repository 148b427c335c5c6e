//! Builds the steps of one rank from the events of its packet sequence.

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

use super::layout::{self, HOST_CLOCK, annotation};
use super::proto::{self, DebugAnnotation, StringTable, TracePacket, TrackEvent};
use crate::model::{Args, CounterValue, DeviceCoverage, Name, Slice, StepData, Time, Track, Value};

/// The state of one rank's packet sequence: its interned strings, its clocks and the step that is being read.
#[derive(Default)]
pub struct SequenceReader {
    /// Indexed by [`StringTable`], and then by a string's number.
    strings: [HashMap<u64, Name>; 4],
    /// The time on each incremental clock, by the clock's id.
    clocks: HashMap<u32, Time>,
    step: Option<OpenStep>,
}

/// A step whose end has not been read yet.
#[derive(Default)]
struct OpenStep {
    data: StepData,
    /// The slices that have not ended, by the track's uuid. The innermost is last.
    open_slices: HashMap<u64, Vec<OpenSlice>>,
    /// The index of the slice that each arrow starts at, by the arrow's id.
    flow_starts: HashMap<u64, u32>,
    flow_ends: Vec<FlowEnd>,
}

struct OpenSlice {
    index: usize,
    /// How much later than measured the slice is drawn.
    shift: Time,
}

struct FlowEnd {
    slice_index: usize,
    flow_id: u64,
}

impl SequenceReader {
    /// Takes in the clock snapshot and the interned strings of a packet, if it has any.
    pub fn update_clocks_and_strings(&mut self, packet: &mut TracePacket) {
        for clock in packet.clock_snapshot.iter().flat_map(|snapshot| &snapshot.clocks) {
            if clock.is_incremental() {
                self.clocks.insert(clock.id(), clock.timestamp() as Time);
            }
        }
        if let Some(data) = &mut packet.interned_data {
            for table in StringTable::ALL {
                for entry in data.table(table) {
                    self.strings[table as usize].insert(entry.iid(), Name::new(entry.text()));
                }
            }
        }
    }

    /// Returns the time of a packet's event. An incremental clock moves to that time.
    pub fn advance_clock(&mut self, packet: &TracePacket) -> Result<Time> {
        let mut time = packet.timestamp() as Time;
        if let Some(clock) = self
            .clocks
            .get_mut(&packet.timestamp_clock_id.unwrap_or(HOST_CLOCK))
        {
            time = clock.saturating_add(time);
            *clock = time;
        }
        ensure!(time >= 0, "an event's time is out of range");
        Ok(time)
    }

    pub fn begin_step(&mut self, event: &TrackEvent, time: Time) -> Result<()> {
        let args = &mut self.args(event)?;
        let device = take_number(args, annotation::MISSING).map(|missing| DeviceCoverage {
            missing: missing as u64,
            busy_until: take_number(args, annotation::BUSY_UNTIL),
        });
        let data = StepData {
            step: take_number(args, annotation::STEP).map(|number| number as u64),
            start: time,
            end: time,
            partial: take(args, annotation::PARTIAL).is_some(),
            is_inferred: take(args, annotation::INFERRED).is_some(),
            device,
            ..StepData::default()
        };
        self.step = Some(OpenStep {
            data,
            ..OpenStep::default()
        });
        Ok(())
    }

    pub fn end_step(&mut self, time: Time) -> Result<StepData> {
        let mut step = self.step.take().context("a step ends that never began")?;
        step.data.end = time.max(step.data.start);
        for end in step.flow_ends {
            step.data.slices[end.slice_index].cause = step.flow_starts.get(&end.flow_id).copied();
        }
        Ok(step.data)
    }

    /// Reads a slice's begin, or an instant. Slices outside any step are skipped: they draw the notices and the report.
    pub fn begin_slice(&mut self, event: &TrackEvent, track: &Track, time: Time) -> Result<()> {
        let category = self.string(StringTable::Categories, event.category_iid())?;
        let category =
            layout::parse_category(&category).with_context(|| format!("unknown category {category:?}"))?;
        let name = self.string(StringTable::Names, event.name_iid())?;
        let mut args = self.args(event)?;
        let Some(step) = &mut self.step else {
            return Ok(());
        };

        take(&mut args, annotation::STEP);
        let shift = take_number(&mut args, annotation::SHIFTED).unwrap_or(0).max(0);
        let mut slice = Slice::new(category, name, track.clone(), time - shift, time - shift);
        if let Some(Value::Text(text)) = take(&mut args, annotation::INFERRED) {
            slice.inferred = layout::parse_inferred(&text);
        }
        args.shrink_to_fit();
        slice.args = args;

        let index = step.data.slices.len();
        step.data.slices.push(slice);
        for flow_id in &event.flow_ids {
            step.flow_starts.insert(*flow_id, index as u32);
        }
        if let Some(flow_id) = event.terminating_flow_id {
            step.flow_ends.push(FlowEnd {
                slice_index: index,
                flow_id,
            });
        }
        if event.kind() == proto::SLICE_BEGIN {
            let open_slices = step.open_slices.entry(event.track_uuid()).or_default();
            open_slices.push(OpenSlice { index, shift });
        }
        Ok(())
    }

    pub fn end_slice(&mut self, event: &TrackEvent, time: Time) {
        if let Some(step) = &mut self.step
            && let Some(open) = step.open_slices.get_mut(&event.track_uuid()).and_then(Vec::pop)
        {
            let slice = &mut step.data.slices[open.index];
            slice.end = (time - open.shift).max(slice.start);
        }
    }

    pub fn add_counter_value(&mut self, counter: &Name, time: Time, value: f64) {
        if let Some(step) = &mut self.step {
            step.data.counter_values.push(CounterValue {
                counter: counter.clone(),
                time,
                value,
            });
        }
    }

    #[inline]
    fn string(&self, table: StringTable, iid: u64) -> Result<Name> {
        let string = self.strings[table as usize].get(&iid);
        string
            .cloned()
            .context("an event uses a name that was never defined")
    }

    fn args(&self, event: &TrackEvent) -> Result<Args> {
        let to_arg = |annotation: &DebugAnnotation| {
            let value = self.value_of(annotation)?;
            let name = self.string(StringTable::AnnotationNames, annotation.name_iid())?;
            Ok((name, value))
        };
        event.annotations.iter().map(to_arg).collect()
    }

    fn value_of(&self, annotation: &DebugAnnotation) -> Result<Value> {
        if let Some(number) = annotation.number {
            Ok(Value::Number(number))
        } else if let Some(address) = annotation.pointer {
            Ok(Value::Address(address))
        } else if let Some(flag) = annotation.flag {
            Ok(Value::Flag(flag))
        } else {
            self.string(StringTable::AnnotationTexts, annotation.text_iid())
                .map(Value::Text)
        }
    }
}

/// Removes an argument, and returns its value.
fn take(args: &mut Args, name: Name) -> Option<Value> {
    let index = args.iter().position(|(key, _)| *key == name)?;
    let (_, value) = args.remove(index);
    Some(value)
}

fn take_number(args: &mut Args, name: Name) -> Option<i64> {
    match take(args, name)? {
        Value::Number(number) => Some(number),
        _ => None,
    }
}
