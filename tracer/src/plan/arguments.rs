//! A probed function's arguments: where they are, and what their bits mean.

use serde::Deserialize;
use tracer_analysis::model::{Arg, Name, Value, key, vocabulary};
use tracer_common::probe::MAX_ARGS;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Argument {
    #[serde(deserialize_with = "name")]
    pub name: Name,
    pub at: Position,
    #[serde(rename = "as", default)]
    pub kind: Kind,
}

/// Among the integer and pointer arguments, from 1. It differs by architecture where a function returns
/// a C++ object: x86-64 passes the place for it as a hidden first argument.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a number, or { x86_64 = N, aarch64 = N }"
)]
pub enum Position {
    Everywhere(u8),
    ByArchitecture { x86_64: u8, aarch64: u8 },
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    I64,
    U64,
    I32,
    U32,
    U8,
    Pointer,
    AclCopyKind,
    RuntimeCopyKind,
    HcclDataType,
    HcclReduceOp,
}

fn name<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
    // The catalogue lives as long as the process, and a static name is copied without counting references.
    String::deserialize(deserializer).map(|text| Name::new(&text))
}

impl Position {
    pub fn here(self) -> u8 {
        match self {
            Self::Everywhere(position) => position,
            Self::ByArchitecture { aarch64, .. } if cfg!(target_arch = "aarch64") => aarch64,
            Self::ByArchitecture { x86_64, .. } => x86_64,
        }
    }

    pub fn is_valid(self) -> bool {
        (1..=MAX_ARGS).contains(&self.here().into())
    }

    pub fn is_on_stack(self) -> bool {
        self.here() > if cfg!(target_arch = "aarch64") { 8 } else { 6 }
    }
}

/// A `count` together with an HCCL data type also gives `bytes`.
pub fn decode(arguments: &[Argument], words: &[u64; MAX_ARGS]) -> Vec<Arg> {
    let word = |argument: &Argument| words[usize::from(argument.at.here()) - 1];
    let value = |argument: &Argument| {
        // The upper half of a register that holds a 32-bit argument is undefined.
        let (word, half) = (word(argument), word(argument) as u32);
        match argument.kind {
            Kind::I64 => Value::Number(word as i64),
            Kind::U64 => word.into(),
            Kind::I32 => Value::Number((half as i32).into()),
            Kind::U32 => half.into(),
            Kind::U8 => (half & 0xff).into(),
            Kind::Pointer => Value::Address(word),
            Kind::AclCopyKind => vocabulary::acl_copy_kind(half).into(),
            Kind::RuntimeCopyKind => vocabulary::runtime_copy_kind(half).into(),
            Kind::HcclDataType => vocabulary::data_type(half).into(),
            Kind::HcclReduceOp => vocabulary::reduce_op(half).into(),
        }
    };
    let mut args: Vec<Arg> = arguments
        .iter()
        .map(|argument| (argument.name.clone(), value(argument)))
        .collect();
    let data_type = arguments
        .iter()
        .find(|argument| argument.kind == Kind::HcclDataType);
    let count = data_type.and_then(|_| arguments.iter().find(|argument| argument.name == key::COUNT));
    let bytes = data_type
        .zip(count)
        .and_then(|(kind, count)| vocabulary::data_bytes(word(kind) as u32, word(count)));
    args.extend(bytes.map(|bytes| (key::BYTES, bytes.into())));
    args
}
