//! Pairs the starts and ends of operators. The bytes come from the job, so any must be harmless.

use foldhash::HashMap;
use tracer_analysis::model::{Input, Name, Names};
use tracer_common::operator::{Edge, input};
use zerocopy::FromBytes;

use super::PythonEvent;

/// Deeper than any real nesting, and more threads than any job has: the rest never ended.
const MAX_OPEN: usize = 1 << 14;

#[derive(Default)]
pub struct Operators {
    names: Names,
    open: HashMap<u64, (Edge, Name, Vec<Input>)>,
}

fn number(bytes: &mut &[u8]) -> Option<u64> {
    prost::encoding::decode_varint(bytes).ok()
}

fn next_input(bytes: &mut &[u8]) -> Option<Input> {
    let numbers = |bytes: &mut &[u8]| {
        (0..number(bytes)?)
            .map(|_| number(bytes).map(|it| it as i64))
            .collect::<Option<_>>()
    };
    Some(match number(bytes)? {
        input::TENSOR => Input::Tensor {
            data_type: number(bytes)?,
            sizes: numbers(bytes)?,
        },
        input::NUMBERS => Input::Numbers(numbers(bytes)?),
        _ => Input::Other,
    })
}

impl Operators {
    pub fn decode(&mut self, mut bytes: &[u8], news: &mut Vec<PythonEvent>) {
        while let Ok((edge, rest)) = Edge::read_from_prefix(bytes) {
            bytes = rest;
            let [name, mut inputs] = [edge.name_bytes, edge.input_bytes].map(|length| {
                bytes
                    .split_off(..bytes.len().min(length.into()))
                    .unwrap_or_default()
            });
            if name.is_empty() {
                let start = self.open.remove(&edge.record).filter(|it| it.0.tid == edge.tid);
                news.extend(start.map(|(it, name, inputs)| PythonEvent::Operator {
                    start: it.time,
                    end: edge.time,
                    tid: it.tid,
                    name,
                    inputs,
                }));
            // torch_npu also reports what it enqueues, which the probes see.
            } else if ![&b"aclnn"[..], b"Hccl"].iter().any(|it| name.starts_with(it)) {
                if self.open.len() == MAX_OPEN {
                    self.open.clear();
                }
                self.open.insert(
                    edge.record,
                    (
                        edge,
                        self.names.get(name),
                        std::iter::from_fn(|| next_input(&mut inputs)).collect(),
                    ),
                );
            }
        }
    }
}
