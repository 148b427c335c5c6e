//! `tensors` on many hosts. Each only relays what its ranks' Pythons are told and say.

use std::sync::mpsc::Sender;
use std::thread;

use anyhow::Result;

use super::Fleet;
use super::protocol::{Reply, Request};
use crate::error::describe;
use crate::outlets::Who;
use crate::target::Trainer;
use crate::tensors::Session;
use crate::tensors::relay::Word;

impl Fleet {
    /// `words` gets those of each member, under its place in the session.
    pub fn relay(
        mut self,
        trainers: &[Trainer],
        session: &mut Session,
        words: &Sender<(usize, Word)>,
    ) -> Result<()> {
        for host in std::mem::take(&mut self.hosts) {
            let own: Vec<Trainer> = trainers.iter().filter(|it| host.runs(it)).cloned().collect();
            let (first, count, words) = (session.members.len(), own.len(), words.clone());
            host.connection.send(&Request::Tensors(own.clone()));
            for (member, trainer) in own.iter().enumerate() {
                let outbox = host.connection.outbox();
                session.add(Who::of(trainer), move |order| outbox.send(&Request::TensorOrder(member, order)));
            }
            thread::Builder::new().spawn(move || {
                let cause = loop {
                    match host.connection.receive() {
                        Ok((Reply::Word(member, word), _)) if member < count => {
                            _ = words.send((first + member, word))
                        }
                        Ok(_) => break "it answered out of turn".into(),
                        Err(error) => break describe(&error),
                    }
                };
                (first..first + count).for_each(|member| {
                    _ = words.send((member, Word::Gone(Some(format!("lost {}: {cause}", host.name)))))
                });
            })?;
        }
        Ok(())
    }
}
