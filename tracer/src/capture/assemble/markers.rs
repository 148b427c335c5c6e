//! Joins the edges of mstx marks and ranges, which MSPTI reports one by one and in any order.

use std::collections::BTreeMap;

use tracer_analysis::model::event::{Edge, Marker, Place};
use tracer_analysis::model::{Category, Slice, Time, Track, key};

/// Ids rise with time, so the oldest go first when edges never come.
const CAPACITY: usize = 1 << 16;

#[derive(Default)]
struct Parts {
    /// The host's first edge, which has the name.
    first: Option<Marker>,
    host_end: Option<Time>,
    device_first: Option<Marker>,
    device_end: Option<Time>,
    host_is_done: bool,
}

#[derive(Default)]
pub struct Markers(BTreeMap<u64, Parts>);

impl Markers {
    /// Passes each slice that this edge completes to `emit`, with the time at which the host issued it.
    pub fn push(
        &mut self,
        marker: Marker,
        track_of: impl Fn(u32) -> Track,
        mut emit: impl FnMut(Time, Slice),
    ) {
        if self.0.len() == CAPACITY {
            self.0.pop_first();
        }
        let parts = self.0.entry(marker.id).or_default();
        let (first, end) = match marker.place {
            Place::Thread(_) => (&mut parts.first, &mut parts.host_end),
            Place::Stream { .. } => (&mut parts.device_first, &mut parts.device_end),
        };
        if marker.edge != Edge::Start {
            *end = Some(marker.time);
        }
        if marker.edge != Edge::End {
            *first = Some(marker);
        }

        let Some(named) = &parts.first else { return };
        if let Some(end) = parts.host_end.take() {
            emit(named.time, slice(named, named, end, &track_of));
            parts.host_is_done = true;
        }
        if let Some((first, end)) = parts.device_first.as_ref().zip(parts.device_end) {
            emit(named.time, slice(named, first, end, &track_of));
            parts.device_first = None;
        }
    }

    /// Ends the ranges that are still open on the host.
    pub fn close_all(
        &mut self,
        time: Time,
        track_of: impl Fn(u32) -> Track,
        mut emit: impl FnMut(Time, Slice),
    ) {
        for parts in std::mem::take(&mut self.0)
            .into_values()
            .filter(|parts| !parts.host_is_done)
        {
            if let Some(named) = parts.first {
                let mut slice = slice(&named, &named, time, &track_of);
                slice.inferred.end = true;
                emit(named.time, slice);
            }
        }
    }
}

fn slice(named: &Marker, first: &Marker, end: Time, track_of: impl Fn(u32) -> Track) -> Slice {
    let track = match first.place {
        Place::Thread(tid) => track_of(tid),
        Place::Stream { device, id } => Track::Stream { device, id },
    };
    let mut slice = Slice::new(Category::Marker, named.name.clone(), track, first.time, end);
    slice.set(key::DOMAIN, named.domain.clone());
    slice.set(key::MARKER_ID, named.id);
    slice
}
