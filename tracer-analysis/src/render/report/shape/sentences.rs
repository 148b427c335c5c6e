//! The words about the job's shape that the terminal and the page share.

use crate::analysis::{FlopsSource, JobLayout, LayoutSource, Matrix, MatrixSource, Mfu, Peak};
use crate::model::Layout;
use crate::model::language::{phrase, tr};
use crate::model::quantity::percent;

/// Such as `Layout: tensor 2 × data 4, from the capture's metadata.` It is `None` if no degree is known to exceed 1.
pub fn layout(layout: &JobLayout) -> Option<String> {
    let source = match layout.source? {
        LayoutSource::Metadata => phrase("from the capture's metadata"),
        LayoutSource::Inferred => phrase("inferred from the groups and their traffic"),
    };
    let named =
        |(name, degree): (&str, Option<u32>)| Some(format!("{name} {}", degree.filter(|size| *size > 1)?));
    let mut degrees: Vec<Option<String>> = Layout::NAMES
        .into_iter()
        .zip(layout.degrees.degrees())
        .map(named)
        .collect();
    let expert = degrees.pop().flatten();
    let factors: Vec<String> = degrees.into_iter().flatten().collect();
    let degrees = match expert {
        None if factors.is_empty() => return None,
        None => factors.join(" × "),
        Some(expert) if factors.is_empty() => expert,
        Some(expert) => tr!("{factors}, with {expert}", factors = factors.join(" × "), expert),
    };
    let is_complete = layout.degrees.degrees()[..4].iter().all(Option::is_some);
    let rest = if is_complete {
        ""
    } else {
        phrase(" The other degrees are not known.")
    };
    Some(tr!("Layout: {degrees}, {source}.{rest}", degrees, source, rest))
}

/// The MFU with the peak that it is measured against, or the rate alone if the peak is not known.
pub fn mfu(mfu: &Mfu) -> String {
    let at_least = if mfu.is_lower_bound() {
        phrase("at least ")
    } else {
        ""
    };
    let rate = format!("{at_least}{}", rate(mfu.flops_per_second));
    let mut text = match mfu.utilisation().zip(mfu.peak.as_ref()) {
        Some((utilisation, known_peak)) => tr!(
            "MFU: {at_least}{percent}. The mean rank does {rate}, against a peak of {peak}.",
            at_least,
            percent = percent(utilisation),
            rate,
            peak = peak(known_peak)
        ),
        None => tr!(
            "MFU: unknown. The mean rank does {rate}, but the chip's peak is not known. Give it with --peak-tflops.",
            rate
        ),
    };
    if mfu.is_lower_bound() {
        text += &match (mfu.counted_share, mfu.source) {
            (Some(share), _) => tr!(
                " The FLOPs of {percent} of the cube kernels' time are not known.",
                percent = percent(1.0 - share)
            ),
            (None, FlopsSource::Ranges) => phrase(" The mfu_flops ranges cover only some operators.").into(),
            (None, _) => phrase(" Some operators may have no count.").into(),
        };
    }
    text
}

fn peak(peak: &Peak) -> String {
    let origin = match peak {
        Peak::Given(_) => "--peak-tflops".into(),
        Peak::OfChip { name, cube } => {
            let name = name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
            tr!(
                "{name}{cores} cores at {megahertz} MHz",
                name,
                cores = cube.cores,
                megahertz = cube.megahertz
            )
        }
    };
    format!("{} ({origin})", rate(peak.flops_per_second()))
}

fn rate(flops_per_second: f64) -> String {
    match flops_per_second {
        ..1e12 => format!("{:.1} GFLOP/s", flops_per_second / 1e9),
        _ => format!("{:.1} TFLOP/s", flops_per_second / 1e12),
    }
}

/// Where the matrix comes from, and what it lacks.
pub fn matrix_origin(matrix: &Matrix) -> String {
    let source = match matrix.source {
        MatrixSource::Measured => phrase("The profiler measured these bytes."),
        MatrixSource::Modelled => phrase("These bytes are estimated from the sizes of the collectives."),
        MatrixSource::Mixed => phrase("These bytes are measured on some ranks, and estimated on the others."),
    };
    let gap = if matrix.is_partial {
        phrase(" Traffic whose size or receiver is not known is left out.")
    } else {
        ""
    };
    format!("{source}{gap}")
}

/// A row or a column of the matrix, such as `3` or `8-15`.
pub fn block(matrix: &Matrix, first: u32) -> String {
    match matrix.ranks_per_block {
        1 => first.to_string(),
        count => format!("{first}-{}", first + (count - 1)),
    }
}
