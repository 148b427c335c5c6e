//! A probed function's arguments: where they are, and what their bits mean.

use serde::Deserialize;
use tracer_analysis::model::{Arg, Name, Value, key, vocabulary};
use tracer_common::probe::MAX_ARGS;

/// How many integer arguments the calling convention passes in registers.
const REGISTER_ARGUMENTS: u8 = if cfg!(target_arch = "aarch64") { 8 } else { 6 };

/// An argument that a probe records, as the catalogue describes it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Argument {
    #[serde(deserialize_with = "deserialize_name")]
    pub name: Name,
    pub at: Position,
    #[serde(rename = "as", default)]
    pub kind: ArgumentKind,
}

/// An argument's position among the integer and pointer arguments, from 1. It differs by architecture where a
/// function returns a C++ object: x86-64 passes the address for the result as a hidden first argument.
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

/// How the bits of an argument are read: the catalogue's `as`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum ArgumentKind {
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

fn deserialize_name<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
    // The catalogue lives as long as the process, and a static name is copied without counting references.
    String::deserialize(deserializer).map(|text| Name::new(&text))
}

impl Position {
    /// The position on the architecture that we run on.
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
        self.here() > REGISTER_ARGUMENTS
    }
}

impl Argument {
    fn word(&self, words: &[u64; MAX_ARGS]) -> u64 {
        words[usize::from(self.at.here()) - 1]
    }

    fn value(&self, words: &[u64; MAX_ARGS]) -> Value {
        let word = self.word(words);
        // The upper half of a register that holds a 32-bit argument is undefined.
        let half = word as u32;
        match self.kind {
            ArgumentKind::I64 => Value::Number(word as i64),
            ArgumentKind::U64 => word.into(),
            ArgumentKind::I32 => Value::Number((half as i32).into()),
            ArgumentKind::U32 => half.into(),
            ArgumentKind::U8 => (half & 0xff).into(),
            ArgumentKind::Pointer => Value::Address(word),
            ArgumentKind::AclCopyKind => vocabulary::acl_copy_kind(half).into(),
            ArgumentKind::RuntimeCopyKind => vocabulary::runtime_copy_kind(half).into(),
            ArgumentKind::HcclDataType => vocabulary::data_type(half).into(),
            ArgumentKind::HcclReduceOp => vocabulary::reduce_op(half).into(),
        }
    }
}

/// Turns the raw words that a probe captured into named values.
///
/// A `count` together with an HCCL data type also gives `bytes`.
pub fn decode(arguments: &[Argument], words: &[u64; MAX_ARGS]) -> Vec<Arg> {
    let mut args: Vec<Arg> = arguments
        .iter()
        .map(|argument| (argument.name.clone(), argument.value(words)))
        .collect();
    if let Some(data_type) = arguments
        .iter()
        .find(|argument| argument.kind == ArgumentKind::HcclDataType)
        && let Some(count) = arguments.iter().find(|argument| argument.name == key::COUNT)
        && let Some(bytes) = vocabulary::data_bytes(data_type.word(words) as u32, count.word(words))
    {
        args.push((key::BYTES, bytes.into()));
    }
    args
}
