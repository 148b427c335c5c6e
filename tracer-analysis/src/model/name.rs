//! Strings that are one word wide and cheap to copy, since the same few names occur millions of times.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, io};

use arcstr::ArcStr;
use borsh::{BorshDeserialize, BorshSerialize};
use foldhash::HashSet;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An immutable, shared string.
#[derive(Clone, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Name(ArcStr);

/// Makes a [`Name`] from a string literal, with no allocation.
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

    /// Copies a string into a new name.
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    /// The text of the name.
    #[inline]
    pub fn as_str(&self) -> &str {
        self
    }

    /// The address of the text. All clones of one name have the same address, for as long as one of them lives.
    #[inline]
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

    #[inline]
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
        <String as Deserialize>::deserialize(deserializer).map(Self::from)
    }
}

impl BorshSerialize for Name {
    fn serialize<W: io::Write>(&self, out: &mut W) -> io::Result<()> {
        BorshSerialize::serialize(self.as_str(), out)
    }
}

/// The summaries of thousands of ranks have the same names, which then share one allocation.
impl BorshDeserialize for Name {
    fn deserialize_reader<R: io::Read>(input: &mut R) -> io::Result<Self> {
        thread_local! {
            static KNOWN: RefCell<Names> = RefCell::default();
        }
        let bytes = Vec::<u8>::deserialize_reader(input)?;
        Ok(KNOWN.with_borrow_mut(|known| known.get(bytes)))
    }
}

/// An interner: it turns bytes from a job or a file into names, and equal names share one allocation.
#[derive(Clone, Debug, Default)]
pub struct Names(HashSet<NameByBytes>);

/// A name that a table finds by its bytes, which then need not be checked for being UTF-8.
#[derive(Clone, Debug, Eq, PartialEq)]
struct NameByBytes(Name);

impl Borrow<[u8]> for NameByBytes {
    fn borrow(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Hash for NameByBytes {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.as_bytes().hash(hasher);
    }
}

impl Names {
    /// A job may put a counter in its names, so the table is cleared when it reaches this size.
    const CAPACITY: usize = 1 << 14;
    /// The first names of the process are leaked, up to this many bytes. A leaked name needs no reference count.
    const MAX_LEAKED_BYTES: usize = 1 << 20;
    /// About how many bytes a name takes apart from its text.
    const BYTES_PER_NAME: usize = 32;

    /// The name with these bytes. Invalid UTF-8 is replaced.
    pub fn get(&mut self, bytes: impl AsRef<[u8]>) -> Name {
        let bytes = bytes.as_ref();
        match self.0.get(bytes) {
            Some(NameByBytes(name)) => name.clone(),
            None => self.add(bytes),
        }
    }

    #[cold]
    fn add(&mut self, bytes: &[u8]) -> Name {
        static LEAKED_BYTES: AtomicUsize = AtomicUsize::new(0);
        let Ok(text) = str::from_utf8(bytes) else {
            return self.get(&*String::from_utf8_lossy(bytes));
        };
        if self.0.len() == Self::CAPACITY {
            self.0.clear();
        }
        let name = Name::new(text);
        if LEAKED_BYTES.fetch_add(name.len() + Self::BYTES_PER_NAME, Ordering::Relaxed)
            < Self::MAX_LEAKED_BYTES
        {
            name.0.leak();
        }
        self.0.insert(NameByBytes(name.clone()));
        name
    }
}
