//! msMonitor's kinds of activity, and its filter on their names.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Category;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub enum ActivityKind {
    Kernel,
    Communication,
    Marker,
    /// Launches, and the calls that no other kind takes.
    #[serde(rename = "API")]
    Api,
    /// This and the rest are calls on the host. MSPTI reports them only where it was preloaded, so probes do.
    Hccl,
    Memory,
    MemSet,
    MemCpy,
}

/// Written `ActivityKind:a,b;Kind:c`. Unless it is empty, it keeps only names that contain a word of their kind's.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct NameFilter(BTreeMap<ActivityKind, Vec<String>>);

impl ActivityKind {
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

    pub fn is_of_memory(self) -> bool {
        matches!(self, Self::Memory | Self::MemSet | Self::MemCpy)
    }

    /// Whether only MSPTI gives it at little cost.
    pub fn needs_mspti(self) -> bool {
        matches!(
            self,
            Self::Kernel | Self::Communication | Self::Marker | Self::Api
        )
    }

    pub fn has_bytes(self) -> bool {
        self.is_of_memory() || matches!(self, Self::Communication | Self::Hccl)
    }
}

impl fmt::Display for ActivityKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&if *self == Self::Api {
            "API".into()
        } else {
            format!("{self:?}")
        })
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
            format!(
                "{text:?} is no kind: expected {}",
                Self::ALL.map(|it| it.to_string()).join(", ")
            )
        })
    }
}

impl NameFilter {
    pub fn keeps(&self, kind: ActivityKind, name: &str) -> bool {
        self.spares(kind)
            || self
                .0
                .get(&kind)
                .is_some_and(|words| words.iter().any(|it| name.contains(it)))
    }

    pub fn keeps_none_of(&self, kind: ActivityKind) -> bool {
        !self.spares(kind) && !self.0.contains_key(&kind)
    }

    fn spares(&self, kind: ActivityKind) -> bool {
        self.0.is_empty() || kind.is_of_memory()
    }
}

impl FromStr for NameFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut filter = Self::default();
        for part in text.split(';').map(str::trim).filter(|it| !it.is_empty()) {
            let (kind, words) = part.split_once(':').unwrap_or((part, ""));
            let words: Vec<String> = words
                .split(',')
                .map(str::trim)
                .filter(|it| !it.is_empty())
                .map(Into::into)
                .collect();
            if words.is_empty() {
                return Err(
                    "expected kinds and parts of names, such as 'Kernel:MatMul,Add;Communication:allReduce'"
                        .into(),
                );
            }
            match kind.parse::<ActivityKind>()? {
                kind if kind.is_of_memory() => return Err(format!("{kind} is never filtered: leave it out")),
                kind => filter.0.entry(kind).or_default().extend(words),
            }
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
    fn a_filter_drops_the_kinds_that_it_does_not_name_but_for_those_of_memory() {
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
