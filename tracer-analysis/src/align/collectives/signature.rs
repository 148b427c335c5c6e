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
        // An operation whose name ends in `v` or `vc` has a different size on each rank.
        let has_one_size = !operation.trim_end_matches(['_', 'c']).ends_with('v');
        Self {
            operation,
            data_type: slice.arg(key::DATA_TYPE).cloned(),
            count: slice.arg(key::COUNT).filter(|_| has_one_size).cloned(),
        }
    }
}
