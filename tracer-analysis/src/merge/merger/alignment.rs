//! How the parts fit together: what to add to each rank's step numbers, and to each part's times.

use super::TracePart;
use super::outline::Outline;
use crate::align::{Anchors, StepMatcher, SyncBasis, solve_clocks, unaligned, weakly_aligned};
use crate::model::{ClockBasis, HostClock, Notice, NoticeKind, Time};

#[derive(Default)]
pub struct MergeAlignment {
    /// By part and rank.
    pub steps: Vec<Vec<Steps>>,
    /// By part.
    pub clock_offsets: Vec<Time>,
    pub clocks: Vec<HostClock>,
    pub notices: Vec<Notice>,
}

#[derive(Clone, Copy)]
pub struct Steps {
    pub offset: u64,
    pub are_own: bool,
}

impl MergeAlignment {
    /// Takes the marks and the anchors out of the outlines.
    pub fn of(parts: &[TracePart], outlines: &mut [Outline]) -> Self {
        let mut hosts: Vec<(String, String)> = Vec::new();
        let mut place = |clock| {
            hosts.iter().position(|known| *known == clock).unwrap_or_else(|| {
                hosts.push(clock);
                hosts.len() - 1
            })
        };
        let clock_of: Vec<usize> = outlines
            .iter()
            .map(|outline| {
                if outline.ranks.is_empty() {
                    0
                } else {
                    place(outline.clock())
                }
            })
            .collect();

        let mut fit = Self::default();
        if parts.len() == 1 || parts.iter().all(|part| part.is_agreed) {
            let as_it_is = |it: &super::outline::RankOutline| Steps {
                offset: 0,
                are_own: it.rank.has_own_steps,
            };
            fit.steps = outlines
                .iter()
                .map(|outline| outline.ranks.iter().map(as_it_is).collect())
                .collect();
        } else {
            fit.line_up_steps(outlines, &clock_of);
        }
        fit.set_clocks(parts, outlines, &clock_of, &hosts);
        fit
    }

    /// The ranks of a part go together, but for those that have steps of their own.
    fn line_up_steps(&mut self, outlines: &mut [Outline], clock_of: &[usize]) {
        let (mut matcher, mut member_of, mut with_steps) = (StepMatcher::default(), Vec::new(), Vec::new());
        for (outline, clock) in outlines.iter_mut().zip(clock_of) {
            let (mut common, mut members) = (None, Vec::new());
            for it in &mut outline.ranks {
                let member = match it.rank.has_own_steps {
                    true => matcher.add_member(*clock),
                    false => *common.get_or_insert_with(|| matcher.add_member(*clock)),
                };
                matcher.add_sync_points(member, std::mem::take(&mut it.marks), usize::MAX);
                members.push(member);
                with_steps.extend(it.steps.map(|_| member));
            }
            member_of.push(members);
        }

        let alignment = matcher.solve(SyncBasis::StepEnd);
        let (joined, _) = alignment.split(&with_steps);
        let group = joined.first().map(|member| alignment.groups[*member]);
        // The capture that began first keeps its numbers.
        let least = joined
            .iter()
            .map(|member| alignment.offsets[*member])
            .min()
            .unwrap_or(0);
        let steps = |member: &usize| match Some(alignment.groups[*member]) == group {
            true => Steps {
                offset: alignment.offsets[*member].abs_diff(least),
                are_own: false,
            },
            false => Steps {
                offset: 0,
                are_own: true,
            },
        };
        self.steps = member_of
            .iter()
            .map(|members| members.iter().map(steps).collect())
            .collect();

        let mut apart = Vec::new();
        for (outline, steps) in outlines.iter_mut().zip(&self.steps) {
            let ranks = outline.ranks.iter().zip(steps);
            apart.extend(
                ranks
                    .filter(|(it, steps)| steps.are_own && it.steps.is_some())
                    .map(|(it, _)| it.rank.rank),
            );
            outline
                .ending
                .iter_mut()
                .for_each(|it| it.notices.retain(|notice| notice.kind != unaligned().kind));
        }
        if !apart.is_empty() {
            let advice =
                "The traces share no collective. Trace all ranks with one command to get the same steps.";
            self.notices
                .push(unaligned().with_advice(advice).for_ranks(apart));
        }
        self.notices
            .extend((alignment.basis == SyncBasis::StepEnd).then(weakly_aligned));
    }

    fn set_clocks(
        &mut self,
        parts: &[TracePart],
        outlines: &mut [Outline],
        clock_of: &[usize],
        hosts: &[(String, String)],
    ) {
        let mut anchors: Vec<Anchors> = (0..hosts.len().max(1)).map(|_| Anchors::default()).collect();
        let mut compared = vec![None; anchors.len()];
        for (index, outline) in outlines
            .iter_mut()
            .enumerate()
            .filter(|(_, outline)| !outline.ranks.is_empty())
        {
            compared[clock_of[index]] = parts[index].clock;
            for (it, steps) in outline.ranks.iter_mut().zip(&self.steps[index]) {
                let offset = i64::try_from(steps.offset).ok().filter(|_| !steps.are_own);
                anchors[clock_of[index]].absorb(std::mem::take(&mut it.anchors), offset);
            }
        }

        // Collectives tie clocks into groups. Another group than the first's is placed by its connection, if any.
        let by_connection = |clock: usize| {
            let (own, first): ((Time, Time), (Time, Time)) = (compared[clock]?, compared[0]?);
            Some((own.0 - first.0, own.1 + first.1))
        };
        let solved = solve_clocks(&anchors)
            .into_iter()
            .enumerate()
            .map(|(clock, it)| match it.reference {
                _ if clock == 0 => (0, Some(0), ClockBasis::Reference),
                0 => match by_connection(clock).filter(|(_, error)| *error < it.error) {
                    Some((offset, error)) => (offset, Some(error), ClockBasis::Connection),
                    None => (it.offset, Some(it.error), ClockBasis::Collectives),
                },
                other => match by_connection(other) {
                    Some((offset, error)) => {
                        (it.offset + offset, Some(it.error + error), ClockBasis::Connection)
                    }
                    None => (it.offset, None, ClockBasis::None),
                },
            });
        let solved: Vec<(Time, Option<Time>, ClockBasis)> = solved.collect();
        self.clock_offsets = clock_of.iter().map(|clock| solved[*clock].0).collect();

        for (outline, clock) in outlines
            .iter()
            .zip(clock_of)
            .filter(|(outline, _)| !outline.ranks.is_empty())
        {
            let (offset_ns, error_ns, basis) = solved[*clock];
            let own = [HostClock {
                host: hosts[*clock].0.clone(),
                offset_ns: 0,
                error_ns: Some(0),
                basis: ClockBasis::Reference,
            }];
            let earlier = outline
                .ending
                .as_ref()
                .map(|ending| &ending.clocks[..])
                .filter(|clocks| !clocks.is_empty());
            for it in earlier.unwrap_or(&own) {
                let moved = HostClock {
                    host: it.host.clone(),
                    offset_ns: it.offset_ns.saturating_add(offset_ns),
                    error_ns: it.error_ns.zip(error_ns).map(|(a, b)| a.saturating_add(b)),
                    basis: it.basis.max(basis),
                };
                if !self.clocks.contains(&moved) {
                    self.clocks.push(moved);
                }
            }
            if basis == ClockBasis::None {
                let text = "no collective ties this host's clock to the first's, so its times are as it measured them";
                self.notices.push(
                    Notice::note(NoticeKind::ClocksNotAligned, text)
                        .for_ranks(outline.ranks.iter().map(|it| it.rank.rank)),
                );
            }
        }
        if self.clocks.len() == 1 {
            self.clocks.clear();
        }
    }
}
