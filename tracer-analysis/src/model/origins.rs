//! Leads each kernel back to the framework's operator and module that asked for it.

use std::cmp::Reverse;

use super::{Category, Slice, StepData, Time, Track, key};

/// Slices that nest on their threads.
struct Nest {
    /// Thread, start, end, place in the unit, and the place here of the one around it.
    entries: Vec<(u32, Time, Time, usize, Option<usize>)>,
}

fn thread_of(slice: &Slice) -> Option<u32> {
    if let Track::Thread { id, .. } = slice.track {
        Some(id)
    } else {
        None
    }
}

impl Nest {
    fn of(slices: &[Slice], is_wanted: impl Fn(usize, &Slice) -> bool) -> Self {
        let wanted = slices
            .iter()
            .enumerate()
            .filter(|(place, it)| is_wanted(*place, it));
        let mut entries: Vec<_> = wanted
            .filter_map(|(place, it)| Some((thread_of(it)?, it.start, it.end, place, None)))
            .collect();
        entries.sort_by_key(|it| (it.0, it.1, Reverse(it.2)));
        let mut open: Vec<usize> = Vec::new();
        for at in 0..entries.len() {
            while open
                .pop_if(|outer| entries[*outer].0 != entries[at].0 || entries[*outer].2 < entries[at].2)
                .is_some()
            {}
            entries[at].4 = open.last().copied();
            open.push(at);
        }
        Self { entries }
    }

    /// The places of those that were under way on the slice's thread at its start, the innermost first.
    fn around(&self, slice: &Slice) -> impl Iterator<Item = usize> + use<'_> {
        let (thread, time) = (thread_of(slice), slice.start);
        let last = self
            .entries
            .partition_point(|it| (Some(it.0), it.1) <= (thread, time))
            .checked_sub(1);
        let all = std::iter::successors(last, |at| self.entries[*at].4).map(|at| self.entries[at]);
        all.filter(move |it| Some(it.0) == thread && it.2 >= time)
            .map(|it| it.3)
    }
}

/// The slices from `first` on are operators and modules. Only the innermost operator with FLOPs keeps them.
pub fn link(unit: &mut StepData, first: usize) {
    let slices = &mut unit.slices;
    let is_module = |it: &Slice| it.arg(key::MODULE).is_some();
    let operators = Nest::of(slices, |place, it| place >= first && !is_module(it));
    let modules = Nest::of(slices, |place, it| place >= first && is_module(it));
    let tasks = Nest::of(slices, |_, it| it.category == Category::Api && it.cause.is_some());
    let counted: Vec<usize> = (first..slices.len())
        .filter(|place| slices[*place].arg(key::FLOPS).is_some())
        .collect();
    let nest = Nest::of(slices, |place, _| counted.binary_search(&place).is_ok());
    for outer in nest.entries.iter().filter_map(|it| it.4) {
        slices[nest.entries[outer].3].args.retain(|it| it.0 != key::FLOPS);
    }

    for place in 0..first {
        let Some(launch) = slices[place]
            .cause
            .map(|it| it as usize)
            .filter(|_| slices[place].category.is_work())
        else {
            continue;
        };
        let enqueue = tasks
            .around(&slices[launch])
            .find_map(|task| slices[task].cause)
            .map(|it| it as usize);
        let origin = &slices[enqueue.unwrap_or(launch)];
        let (around, module): (Vec<usize>, _) =
            (operators.around(origin).collect(), modules.around(origin).next());
        let module = module.and_then(|it| slices[it].text(key::MODULE).cloned());
        module
            .into_iter()
            .for_each(|name| slices[place].set(key::MODULE, name));
        let Some(&operator) = around.first() else { continue };
        let (name, shapes) = (slices[operator].name.clone(), slices[operator].args.clone());
        slices[place].set(key::OPERATOR, name);
        slices[place].args.extend(
            shapes
                .into_iter()
                .filter(|it| [key::INPUT_SHAPES, key::INPUT_TYPES].contains(&it.0)),
        );
        // A collective's call has an arrow from its enqueue already.
        let target = if slices[launch].cause.is_none() {
            launch
        } else {
            enqueue.unwrap_or(launch)
        };
        slices[target].cause.get_or_insert(operator as u32);
        if let Some(owner) = around
            .into_iter()
            .find(|it| slices[*it].arg(key::FLOPS).is_some())
        {
            let time = slices[owner].number(key::DEVICE_TIME).unwrap_or(0) + slices[place].duration();
            slices[owner].set(key::DEVICE_TIME, time);
        }
    }
}
