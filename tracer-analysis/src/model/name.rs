//! Strings that are one word wide and cheap to copy, since the same few names occur millions of times.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};

use arcstr::ArcStr;
use foldhash::HashMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Name(pub(crate) ArcStr);

/// A name that is known when compiling, and so costs no allocation.
#[macro_export]
macro_rules! literal_name {
    ($text:expr) => {
        $crate::model::Name::from_literal($crate::model::literal!($text))
    };
}
#[doc(hidden)]
pub use arcstr::literal;
pub use literal_name as name;

impl Name {
    #[doc(hidden)]
    pub const fn from_literal(text: arcstr::ArcStr) -> Self {
        Self(text)
    }

    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        self
    }

    /// Copies of one name have the same, for as long as one of them lives.
    pub fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self::new(&text)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, formatter)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self)
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}

/// Turns bytes from a job or a file into names, sharing one allocation among equal ones.
#[derive(Debug, Default)]
pub struct Names(HashMap<Box<[u8]>, Name>);

impl Names {
    /// A job may put a counter in its names, so the table starts over at this size.
    const CAPACITY: usize = 1 << 14;
    /// A name that is never freed needs no count of its copies. This many bytes of a process's first names are such.
    const LASTING_BYTES: usize = 1 << 20;

    pub fn get(&mut self, bytes: impl AsRef<[u8]>) -> Name {
        static LASTING: AtomicUsize = AtomicUsize::new(0);
        let bytes = bytes.as_ref();
        if let Some(name) = self.0.get(bytes) {
            return name.clone();
        }
        if self.0.len() == Self::CAPACITY {
            self.0.clear();
        }
        let name = Name::new(&String::from_utf8_lossy(bytes));
        if LASTING.fetch_add(name.len() + 32, Ordering::Relaxed) < Self::LASTING_BYTES {
            name.0.leak();
        }
        self.0.insert(bytes.into(), name.clone());
        name
    }
}
