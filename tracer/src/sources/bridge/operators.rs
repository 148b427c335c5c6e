//! Pairs the starts and ends of operators. The bytes come from the job, so no content may do harm.

use foldhash::HashMap;
use tracer_analysis::model::{Input, Name, Names};
use tracer_common::operator::{Edge, input};
use zerocopy::FromBytes;

use super::events::PythonEvent;

/// No job nests so deeply or has so many threads. So if this many operators are open, most of them will never end.
const MAX_OPEN_OPERATORS: usize = 1 << 14;
/// torch_npu also reports the calls that it enqueues. The probes see those already.
const ENQUEUED_PREFIXES: [&[u8]; 2] = [b"aclnn", b"Hccl"];

/// Turns the records of the agent's operator callbacks into events.
#[derive(Default)]
pub struct OperatorDecoder {
    names: Names,
    /// By the address of torch's record of the call.
    open: HashMap<u64, OpenOperator>,
}

/// An operator that has started and not yet ended.
struct OpenOperator {
    start: u64,
    tid: u32,
    name: Name,
    inputs: Vec<Input>,
}

impl OperatorDecoder {
    /// Appends an event for each operator that ends in these records. A record with no name is an end.
    pub fn decode(&mut self, mut bytes: &[u8], events: &mut Vec<PythonEvent>) {
        while let Ok((edge, rest)) = Edge::read_from_prefix(bytes) {
            bytes = rest;
            let name = take_up_to(&mut bytes, edge.name_bytes.into());
            let inputs = take_up_to(&mut bytes, edge.input_bytes.into());
            if name.is_empty() {
                events.extend(self.on_end(&edge));
            } else if !ENQUEUED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                self.on_start(&edge, name, inputs);
            }
        }
    }

    fn on_start(&mut self, edge: &Edge, name: &[u8], mut inputs: &[u8]) {
        if self.open.len() == MAX_OPEN_OPERATORS {
            self.open.clear();
        }
        let operator = OpenOperator {
            start: edge.time,
            tid: edge.tid,
            name: self.names.get(name),
            inputs: std::iter::from_fn(|| take_input(&mut inputs)).collect(),
        };
        self.open.insert(edge.record, operator);
    }

    fn on_end(&mut self, edge: &Edge) -> Option<PythonEvent> {
        let operator = self.open.remove(&edge.record)?;
        (operator.tid == edge.tid).then_some(PythonEvent::Operator {
            start: operator.start,
            end: edge.time,
            tid: operator.tid,
            name: operator.name,
            inputs: operator.inputs,
        })
    }
}

fn take_up_to<'a>(bytes: &mut &'a [u8], length: usize) -> &'a [u8] {
    let (taken, rest) = bytes.split_at(length.min(bytes.len()));
    *bytes = rest;
    taken
}

fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    prost::encoding::decode_varint(bytes).ok()
}

/// A list is its length, and then its numbers.
fn take_numbers<List: FromIterator<i64>>(bytes: &mut &[u8]) -> Option<List> {
    let length = take_number(bytes)?;
    (0..length).map(|_| Some(take_number(bytes)? as i64)).collect()
}

fn take_input(bytes: &mut &[u8]) -> Option<Input> {
    Some(match take_number(bytes)? {
        input::TENSOR => Input::Tensor {
            data_type: take_number(bytes)?,
            sizes: take_numbers(bytes)?,
        },
        input::NUMBERS => Input::Numbers(take_numbers(bytes)?),
        _ => Input::Other,
    })
}
