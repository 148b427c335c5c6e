//! Takes the place of `database.rs` in a build without SQLite.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::Row;
use super::communication::Communication;
use crate::model::{Rank, StepData};

pub enum Database {}

impl Database {
    pub fn create(_folder: &Path, _rank: &Rank) -> Result<Self> {
        Err(crate::formats::ascend::no_sqlite().into())
    }

    pub fn write(&mut self, _unit: &StepData, _rows: &[Row]) -> Result<()> {
        match *self {}
    }

    pub fn finish(self, _communication: &Communication, _metadata: &Value) -> Result<()> {
        match self {}
    }
}
