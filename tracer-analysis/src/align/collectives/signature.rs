//! What the members of a collective must agree on.

use crate::model::{Name, Slice, Value, key};

/// The operation, the data type and the size of a collective.
#[derive(PartialEq)]
pub(super) struct Signature {
    pub operation: Name,
    data_type: Option<Value>,
    count: Option<Value>,
}

impl Signature {
    pub fn of(operation: Name, slice: &Slice) -> Self {
        // An all-to-all, or an operation whose name ends in `v`, may have a different size on each rank.
        let lowercase = operation.to_ascii_lowercase();
        let has_one_size = !lowercase.starts_with("alltoall") && !lowercase.ends_with('v');
        Self {
            operation,
            data_type: slice.arg(key::DATA_TYPE).cloned(),
            count: slice.arg(key::COUNT).filter(|_| has_one_size).cloned(),
        }
    }
}
