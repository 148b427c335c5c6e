//! Lets the owner of a summary keep the replay's kernels outside of memory. They are most of a long capture's summary.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use borsh::{BorshDeserialize, BorshSerialize};

/// A place for the encoded kernels of steps.
pub(crate) trait KernelStore: fmt::Debug + Send + Sync {
    /// Returns where the bytes now are, or `None` if they are to stay in memory.
    fn put(&self, bytes: &[u8]) -> Option<Range<u64>>;
    fn get(&self, place: Range<u64>) -> io::Result<Vec<u8>>;
    /// Whether [`Self::get`] has ever failed.
    fn has_failed(&self) -> bool;
}

/// The encoded kernels of one step.
#[derive(Clone, Debug)]
pub(super) enum KernelBytes {
    InMemory(Box<[u8]>),
    Stored(Arc<dyn KernelStore>, Range<u64>),
}

impl KernelBytes {
    pub fn offer_to(&mut self, store: &Arc<dyn KernelStore>) {
        if let Self::InMemory(bytes) = self
            && let Some(place) = store.put(bytes)
        {
            *self = Self::Stored(Arc::clone(store), place);
        }
    }

    pub fn read(&self) -> io::Result<Cow<'_, [u8]>> {
        match self {
            Self::InMemory(bytes) => Ok(Cow::Borrowed(bytes)),
            Self::Stored(store, place) => store.get(place.clone()).map(Cow::Owned),
        }
    }

    pub fn has_store_failed(&self) -> bool {
        matches!(self, Self::Stored(store, _) if store.has_failed())
    }
}

impl BorshSerialize for KernelBytes {
    fn serialize<W: io::Write>(&self, out: &mut W) -> io::Result<()> {
        self.read()?.serialize(out)
    }
}

impl BorshDeserialize for KernelBytes {
    fn deserialize_reader<R: io::Read>(input: &mut R) -> io::Result<Self> {
        BorshDeserialize::deserialize_reader(input).map(Self::InMemory)
    }
}
