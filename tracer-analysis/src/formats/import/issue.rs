//! Follows work back to the moment at which the framework asked for it, and to the operator that did.

use foldhash::HashMap;

use super::draft::Piece;
use crate::model::{Category, Name, Time, Track, key};

/// Slices that do not overlap, for each thread, in order: start, end and index.
struct Rows(HashMap<u32, Vec<(Time, Time, usize)>>);

impl Rows {
    /// Of slices that lie within each other, the outermost is kept.
    fn of(pieces: &[Piece], is_wanted: impl Fn(&Piece) -> bool) -> Self {
        let mut rows: HashMap<u32, Vec<_>> = HashMap::default();
        for (index, piece) in pieces.iter().enumerate().filter(|(_, piece)| is_wanted(piece)) {
            if let Track::Thread { id, .. } = piece.slice.track {
                rows.entry(id)
                    .or_default()
                    .push((piece.slice.start, piece.slice.end, index));
            }
        }
        for row in rows.values_mut() {
            row.sort_by_key(|(start, end, _)| (*start, -end));
            row.dedup_by(|later, earlier| later.0 < earlier.1);
        }
        Self(rows)
    }

    fn at(&self, (tid, time): (u32, Time)) -> Option<usize> {
        let row = self.0.get(&tid)?;
        let (_, end, index) = row[..row.partition_point(|(start, ..)| *start <= time)].last()?;
        (time <= *end).then_some(*index)
    }
}

fn place(piece: &Piece) -> Option<(u32, Time)> {
    match piece.slice.track {
        Track::Thread { id, .. } => Some((id, piece.slice.start)),
        _ => None,
    }
}

/// When each piece was asked for, if that can be told. Kernels and collectives are given their operators.
pub fn trace_back(pieces: &mut [Piece]) -> Vec<Option<Time>> {
    let is_framework = |piece: &Piece| piece.slice.category == Category::Framework;
    let dequeues = Rows::of(pieces, |it| is_framework(it) && it.slice.cause.is_some());
    let is_operator = |name: &Name| {
        ["aten::", "npu::", "c10d::"]
            .iter()
            .any(|space| name.starts_with(space))
    };
    let operators = Rows::of(pieces, |it| is_framework(it) && is_operator(&it.slice.name));

    let mut times = Vec::with_capacity(pieces.len());
    for index in 0..pieces.len() {
        let piece = &pieces[index];
        let cause = |piece: &Piece| place(&pieces[piece.slice.cause? as usize]);
        let made = piece.origin.or_else(|| cause(piece)).or_else(|| place(piece));
        let asked = made.map(|made| {
            dequeues
                .at(made)
                .and_then(|it| cause(&pieces[it]))
                .unwrap_or(made)
        });
        times.push(asked.map(|(_, time)| time));
        if let Some(operator) = asked
            .filter(|_| piece.slice.category.is_work())
            .and_then(|it| operators.at(it))
        {
            let name = pieces[operator].slice.name.clone();
            pieces[index].slice.set(key::OPERATOR, name);
        }
    }
    times
}
