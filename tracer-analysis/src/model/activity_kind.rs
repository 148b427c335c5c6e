//! msMonitor's kinds of activity, and its filter on their names.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::slice::Category;

/// msMonitor's classes of activity.
///
/// The last four are calls on the host. MSPTI reports those only if it was preloaded, so probes report them.
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, strum::Display,
)]
pub enum ActivityKind {
    /// Kernels on the device.
    Kernel,
    /// Collectives on the device.
    Communication,
    /// mstx marks and ranges.
    Marker,
    /// Launches, and the calls that are of no other kind.
    #[serde(rename = "API")]
    #[strum(to_string = "API")]
    Api,
    /// Calls into HCCL.
    Hccl,
    /// Calls that allocate or free memory.
    Memory,
    /// Calls that fill memory.
    MemSet,
    /// Calls that copy memory.
    MemCpy,
}

/// A filter on the names of activities, which is written like `Kernel:MatMul,Add;Communication:allReduce`.
///
/// It keeps a name that contains one of the words listed for its kind. An empty filter keeps everything, and the
/// memory kinds are never filtered.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct NameFilter(BTreeMap<ActivityKind, Vec<String>>);

impl ActivityKind {
    /// Every kind.
    pub const ALL: [Self; 8] = [
        Self::Kernel,
        Self::Communication,
        Self::Marker,
        Self::Api,
        Self::Hccl,
        Self::Memory,
        Self::MemSet,
        Self::MemCpy,
    ];

    /// The kind of a slice with this category and name, if msMonitor has one for it.
    pub fn of(category: Category, name: &str) -> Option<Self> {
        Some(match (category, name.strip_prefix("aclrt")) {
            (Category::Kernel, _) => Self::Kernel,
            (Category::Collective, _) => Self::Communication,
            (Category::Marker, _) => Self::Marker,
            (Category::Api, Some(call)) if call.starts_with("Memcpy") => Self::MemCpy,
            (Category::Api, Some(call)) if call.starts_with("Memset") => Self::MemSet,
            (Category::Api, Some(call)) if call.starts_with("Malloc") || call.starts_with("Free") => {
                Self::Memory
            }
            (Category::Api, None) if name.starts_with("Hccl") => Self::Hccl,
            (Category::Api, _) => Self::Api,
            _ => return None,
        })
    }

    /// Whether these are calls that allocate, fill or copy memory.
    pub fn is_memory_call(self) -> bool {
        matches!(self, Self::Memory | Self::MemSet | Self::MemCpy)
    }

    /// Whether MSPTI is the only cheap source of this kind.
    pub fn needs_mspti(self) -> bool {
        matches!(
            self,
            Self::Kernel | Self::Communication | Self::Marker | Self::Api
        )
    }

    /// Whether activities of this kind have a size.
    pub fn has_bytes(self) -> bool {
        self.is_memory_call() || matches!(self, Self::Communication | Self::Hccl)
    }
}

impl FromStr for ActivityKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_named = |name: &str| name.eq_ignore_ascii_case(text.trim());
        if ["AclAPI", "NodeAPI", "RuntimeAPI"].into_iter().any(is_named) {
            return Err(format!(
                "the levels of calls are not told apart: use API for {text}"
            ));
        }
        let known = Self::ALL.into_iter().find(|kind| is_named(&kind.to_string()));
        known.ok_or_else(|| {
            let expected = Self::ALL.map(|kind| kind.to_string()).join(", ");
            format!("{text:?} is no kind: expected {expected}")
        })
    }
}

impl NameFilter {
    /// Whether an activity of this kind and name passes the filter.
    pub fn keeps(&self, kind: ActivityKind, name: &str) -> bool {
        let has_match = |words: &Vec<String>| words.iter().any(|word| name.contains(word));
        self.keeps_all_of(kind) || self.0.get(&kind).is_some_and(has_match)
    }

    /// Whether no activity of this kind can pass the filter.
    pub fn keeps_none_of(&self, kind: ActivityKind) -> bool {
        !self.keeps_all_of(kind) && !self.0.contains_key(&kind)
    }

    fn keeps_all_of(&self, kind: ActivityKind) -> bool {
        self.0.is_empty() || kind.is_memory_call()
    }
}

/// The parts of a list, without blank ones and without the spaces around them.
fn list_items(list: &str, separator: char) -> impl Iterator<Item = &str> {
    list.split(separator)
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

impl FromStr for NameFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut filter = Self::default();
        for part in list_items(text, ';') {
            let (kind, words) = part.split_once(':').unwrap_or((part, ""));
            let words: Vec<String> = list_items(words, ',').map(String::from).collect();
            if words.is_empty() {
                let example = "Kernel:MatMul,Add;Communication:allReduce";
                return Err(format!("expected kinds and parts of names, such as '{example}'"));
            }
            let kind: ActivityKind = kind.parse()?;
            if kind.is_memory_call() {
                return Err(format!("{kind} is never filtered: leave it out"));
            }
            filter.0.entry(kind).or_default().extend(words);
        }
        Ok(filter)
    }
}

impl fmt::Display for NameFilter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self
            .0
            .iter()
            .map(|(kind, words)| format!("{kind}:{}", words.join(",")))
            .collect();
        formatter.write_str(&parts.join(";"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_drops_the_kinds_that_it_does_not_name_except_the_memory_kinds() {
        let filter: NameFilter = " kernel: Mat, Add ;API:aten::mm;".parse().unwrap();
        assert_eq!(filter.to_string(), "Kernel:Mat,Add;API:aten::mm");
        let cases = [
            (ActivityKind::Kernel, "aMatMul"),
            (ActivityKind::Kernel, "Relu"),
            (ActivityKind::Marker, "Mat"),
            (ActivityKind::MemCpy, "x"),
        ];
        assert_eq!(
            cases.map(|(kind, name)| filter.keeps(kind, name)),
            [true, false, false, true]
        );
        for wrong in ["Kernel", "Kernel:", "Kernal:a", "MemCpy:a", "AclAPI:a"] {
            assert!(wrong.parse::<NameFilter>().is_err(), "{wrong}");
        }
    }
}
