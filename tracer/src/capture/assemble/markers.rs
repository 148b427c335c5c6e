//! Joins the edges of mstx marks and ranges into slices.
//!
//! MSPTI reports the edges one by one and in any order. A marker has a side on the host, and may have one on
//! the device. A side becomes a slice once both its edges have come, and also the host's first edge, which
//! has the name. A range that is still open on the host when the capture ends gets an inferred end.

use std::collections::BTreeMap;
use std::mem;

use tracer_analysis::model::event::{Edge, Marker, MarkerTrack};
use tracer_analysis::model::{Category, Slice, Time, Track, key};

/// Beyond this many markers, the one with the lowest id is forgotten. Ids rise with time, so that is the
/// oldest.
const MAX_MARKERS: usize = 1 << 16;

/// A slice that is not a probed call, with the time at which the host issued it.
pub struct IssuedSlice {
    pub issued: Time,
    pub slice: Slice,
}

/// The edges of a marker that have come from the host, or from the device.
#[derive(Default)]
struct MarkerSide {
    first_edge: Option<Marker>,
    end: Option<Time>,
}

#[derive(Default)]
struct PartialMarker {
    host: MarkerSide,
    device: MarkerSide,
    has_host_slice: bool,
}

/// The markers of which some edges have come.
#[derive(Default)]
pub struct MarkerJoiner {
    by_id: BTreeMap<u64, PartialMarker>,
}

impl MarkerJoiner {
    /// Returns the slices that this edge completes.
    pub fn push(&mut self, edge: Marker, track_of: impl Fn(u32) -> Track) -> Vec<IssuedSlice> {
        if self.by_id.len() == MAX_MARKERS {
            self.by_id.pop_first();
        }
        let marker = self.by_id.entry(edge.id).or_default();
        let side = match edge.place {
            MarkerTrack::Thread(_) => &mut marker.host,
            MarkerTrack::Stream { .. } => &mut marker.device,
        };
        // An instant is both the first edge and the end.
        if edge.edge != Edge::Start {
            side.end = Some(edge.time);
        }
        if edge.edge != Edge::End {
            side.first_edge = Some(edge);
        }

        let mut completed = Vec::new();
        let Some(named_edge) = &marker.host.first_edge else {
            return completed;
        };
        if let Some(end) = marker.host.end.take() {
            completed.push(side_slice(named_edge, named_edge, end, &track_of));
            marker.has_host_slice = true;
        }
        if let Some(end) = marker.device.end
            && let Some(first_edge) = marker.device.first_edge.take()
        {
            completed.push(side_slice(named_edge, &first_edge, end, &track_of));
        }
        completed
    }

    /// Ends the ranges that are still open on the host, and returns their slices.
    pub fn close_all(&mut self, time: Time, track_of: impl Fn(u32) -> Track) -> Vec<IssuedSlice> {
        let mut closed = Vec::new();
        for marker in mem::take(&mut self.by_id).into_values() {
            if !marker.has_host_slice
                && let Some(named_edge) = marker.host.first_edge
            {
                let mut range = side_slice(&named_edge, &named_edge, time, &track_of);
                range.slice.inferred.end = true;
                closed.push(range);
            }
        }
        closed
    }
}

/// The slice of the side that begins with `first_edge`. `named_edge` is the host's first edge.
fn side_slice(
    named_edge: &Marker,
    first_edge: &Marker,
    end: Time,
    track_of: impl Fn(u32) -> Track,
) -> IssuedSlice {
    let track = match first_edge.place {
        MarkerTrack::Thread(tid) => track_of(tid),
        MarkerTrack::Stream { device, id } => Track::Stream { device, id },
    };
    let mut slice = Slice::new(
        Category::Marker,
        named_edge.name.clone(),
        track,
        first_edge.time,
        end,
    );
    slice.set(key::DOMAIN, named_edge.domain.clone());
    slice.set(key::MARKER_ID, named_edge.id);
    IssuedSlice {
        issued: named_edge.time,
        slice,
    }
}
