//! Sums a rank's collectives, for each step and communicator.

use anyhow::Result;
use indexmap::IndexMap;

use super::rank_tables::time_key::{
    START, SYNCHRONIZATION, SYNCHRONIZATION_RATIO, TRANSIT, WAIT, WAIT_RATIO,
};
use super::rank_tables::{Collective, Measures, OperationId, ratio};
use crate::formats::ascend::read::rank_facts::json_number;

/// Returns each sum as if it were one more collective.
pub fn totals_of(collectives: &[Collective]) -> Result<Vec<Collective>> {
    let mut sums: IndexMap<(&str, &str), (OperationId, Measures)> = IndexMap::new();
    for collective in collectives {
        let id = &collective.id;
        let (_, sum) = sums
            .entry((&id.step, id.group()))
            .or_insert_with(|| (id.of_total(), Measures::default()));
        sum.add(collective.measures()?);
    }
    let mut totals = Vec::new();
    for (id, mut sum) in sums.into_values() {
        sum.set_ratios();
        totals.push(Collective::new(id, &sum)?);
    }
    Ok(totals)
}

impl Measures {
    pub fn time(&self, name: &str) -> Option<f64> {
        json_number(self.times.get(name)?)
    }

    fn add(&mut self, other: Self) {
        for (name, value) in other.times {
            if ![START, WAIT_RATIO, SYNCHRONIZATION_RATIO].contains(&name.as_str()) {
                let sum = self.time(&name).unwrap_or(0.0) + json_number(&value).unwrap_or(0.0);
                self.times.insert(name, sum.into());
            }
        }
        for (kind, transport) in other.transports {
            let sum = self.transports.entry(kind).or_default();
            sum.megabytes += transport.megabytes;
            sum.milliseconds += transport.milliseconds;
            for (size, (count, milliseconds)) in transport.packets {
                let (total_count, total_milliseconds) = sum.packets.entry(size).or_default();
                *total_count = total_count.saturating_add(count);
                *total_milliseconds += milliseconds;
            }
        }
    }

    fn set_ratios(&mut self) {
        let transit = self.time(TRANSIT).unwrap_or(0.0);
        for (name, ratio_name) in [(WAIT, WAIT_RATIO), (SYNCHRONIZATION, SYNCHRONIZATION_RATIO)] {
            let time = self.time(name).unwrap_or(0.0);
            self.times
                .insert(ratio_name.into(), ratio(time, time + transit).into());
        }
        for transport in self.transports.values_mut() {
            transport.bandwidth = ratio(transport.megabytes, transport.milliseconds);
        }
    }
}
