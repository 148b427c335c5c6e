//! Takes each event to the part of the assembler that holds its kind.

use tracer_analysis::model::event::{Api, Event, Loss, Role, Source};
use tracer_analysis::model::{Category, SECOND, Slice, Time};

use super::Assembler;
use super::calls::Call;

/// One step cannot hold more than this. It bounds our memory, whatever the job sends.
const MAX_HELD: usize = 4_000_000;

impl Assembler {
    pub fn push(&mut self, event: Event) {
        let is_full = self.launches.pending().max(self.waiting.len()) >= MAX_HELD;
        match (event, &mut self.order) {
            (Event::ThreadName { tid, name }, _) => self.calls.name_thread(tid, name),
            (Event::Entry(entry), _) => self.calls.enter(entry),
            (Event::Exit(exit), _) => self.calls.exit(exit),
            (Event::Loss(loss), _) => self.note_loss(loss),
            _ if is_full => self.drop_for_want_of_room(Source::Agent),
            (Event::Task(_), None) => {}
            (Event::Task(task), Some(order)) => {
                self.launches.push_api(order.launch_of(task), &mut self.calls)
            }
            (Event::Api(record), _) if record.is_drain() => {
                self.calls
                    .queue
                    .passes
                    .drained(record.tid, record.start, Time::MIN, Vec::new)
            }
            (Event::Api(record), _) if !self.has_probes && record.is_blocking_copy() => {
                self.hold_record(record, false)
            }
            (Event::Api(record), None) if record.is_graph_replay() => self.hold_replay(record),
            (Event::Api(record), None) => self.launches.push_api(record, &mut self.calls),
            (Event::Api(record), Some(order)) => {
                order
                    .renumber_api(record)
                    .into_iter()
                    .for_each(|record| self.launches.push_api(record, &mut self.calls));
            }
            (Event::Work(mut work), order) => {
                if let Some(order) = order {
                    work = order.renumber_work(work);
                }
                self.clues.iter_mut().for_each(|clues| clues.work_ended(&work));
                self.launches.push_work(work);
            }
            (Event::Marker(marker), _) => {
                let mut slices = Vec::new();
                self.markers.push(
                    marker,
                    |tid| self.calls.track(tid),
                    |time, slice| slices.push((time, slice)),
                );
                self.hold_slices(slices, false);
            }
        }
        if is_full && self.calls.finished.drain(..).count() > 0 {
            self.drop_for_want_of_room(Source::Probes);
        }
        self.hold_finished_calls();
    }

    fn drop_for_want_of_room(&mut self, source: Source) {
        self.losses.add(Loss {
            source,
            count: 1,
            from: self.now - SECOND,
            to: self.now,
        });
    }

    fn note_loss(&mut self, loss: Loss) {
        if loss.source == Source::Probes {
            self.calls.close_all(loss.from);
            self.calls.queue.events_were_lost();
        }
        self.losses.add(loss);
    }

    /// MSPTI's record of a replay stands for it where no probe saw the call.
    fn hold_replay(&mut self, record: Api) {
        if self
            .calls
            .host_at(record.tid, record.start.midpoint(record.end))
            .is_none_or(|host| host.role != Role::Replay)
        {
            self.hold_record(record, true);
        }
    }

    fn hold_record(
        &mut self,
        Api {
            name,
            tid,
            start,
            end,
            ..
        }: Api,
        is_replay: bool,
    ) {
        self.hold_slices(
            vec![(
                start,
                Slice::new(Category::Api, name, self.calls.track(tid), start, end),
            )],
            is_replay,
        );
    }

    pub(super) fn hold_slices(&mut self, slices: Vec<(Time, Slice)>, is_replay: bool) {
        for (issued, slice) in slices {
            let serial = self.calls.next_serial();
            self.calls.finished.push(Call {
                slice,
                serial,
                issued,
                cause: None,
                is_replay,
                is_calibration: false,
            });
        }
        self.hold_calls(|_| true);
    }

    fn hold_calls(&mut self, is_wanted: impl Fn(&Call) -> bool) {
        for call in self.calls.finished.drain(..).filter(is_wanted) {
            self.clues.iter_mut().for_each(|clues| clues.call_ended(&call));
            self.has_seen_replay |= call.is_replay;
            self.waiting.insert((call.issued, call.serial), call);
        }
    }

    pub(super) fn hold_finished_calls(&mut self) {
        // MSPTI reports markers itself, with their domains and device sides.
        let has_mspti = self.device_span.is_some();
        self.hold_calls(|call| {
            !(call.is_calibration || (has_mspti && call.slice.category == Category::Marker))
        });
    }
}
