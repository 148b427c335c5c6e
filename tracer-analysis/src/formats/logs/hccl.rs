//! The lines in which HCCL says whom a process waited for. CANN's logs and consoles have the same words.

use super::fields::{self, Line, MAX_RANKS, address, after, captured_rank, number, rank, regex, value};
use crate::model::Name;
use crate::model::logs::{Event, Membership, Peer, ProcessLog, Stage, Symptom, Wait};

/// A wait keeps this many peers.
const MAX_PEERS: usize = 16;

/// Reads the error lines of one process. HCCL spreads one wait over several lines.
#[derive(Default)]
pub struct HcclReader {
    /// The line that started the wait to which later lines add.
    open_wait: Option<u64>,
}

/// What a line adds to what is known of its process.
#[derive(Default)]
pub struct HcclLine {
    /// The line is HCCL's, so no signature needs to be looked for.
    pub is_understood: bool,
    /// The process's own place in the communicator of its newest wait.
    pub membership: Option<Membership>,
}

impl HcclReader {
    /// A quick check that rules out most lines of a cascade of errors.
    pub fn may_read(text: &str) -> bool {
        let words = regex!(
            r"nformation|FFTS\+|EI00|[tT]imeout|time out|rankinfo|\| |Transport init|cqe err|tag\[|Occurred|check fail"
        );
        words.is_match(text)
    }

    pub fn read(&mut self, line: &Line, process: &mut ProcessLog) -> HcclLine {
        let text = line.body;
        read_heartbeat(line, process);
        let is_task = regex!(r"base (?:opI|i)nformation|FFTS\+ run failed").is_match(text);
        if is_task || text.contains("EI0002") || text.contains("EI0012") {
            self.start(line, task_stage(text), process);
        }
        let is_about_task =
            is_task || regex!(r"(?:para|groupRank|opData) information|EI00[01]2").is_match(text);
        if is_about_task {
            let membership = self.add_task_details(line, process);
            return HcclLine {
                is_understood: true,
                membership,
            };
        }
        // HCCL gives its verdict only when a task has failed.
        let is_verdict = text.contains("Occurred");
        if is_verdict && process.waits().next().is_none() {
            self.start(line, Stage::Unknown, process);
        }
        let is_understood = self.read_set_up(line, process)
            || self.read_link(line, process)
            || read_mismatch(line, process)
            || is_verdict;
        HcclLine {
            is_understood,
            membership: None,
        }
    }

    fn start(&mut self, line: &Line, stage: Stage, process: &mut ProcessLog) {
        process.add(line.symptom(Event::wait(stage, [])));
        self.open_wait = Some(line.number);
    }

    fn open<'a>(&self, process: &'a mut ProcessLog) -> Option<&'a mut Symptom> {
        let number = self.open_wait?;
        let is_open = |symptom: &&mut Symptom| symptom.line.line == number && symptom.wait().is_some();
        process.symptoms.iter_mut().rfind(is_open)
    }

    /// Adds a peer to the open wait of this stage, or to a new one.
    fn add_peer(&mut self, line: &Line, stage: Stage, peer: Option<Peer>, process: &mut ProcessLog) {
        let open = self.open(process).and_then(|symptom| symptom.wait());
        if open.is_none_or(|wait| wait.stage != stage) {
            self.start(line, stage, process);
        }
        if let Some(symptom) = self.open(process) {
            name_peer(symptom, line, peer);
        }
    }

    fn add_task_details(&mut self, line: &Line, process: &mut ProcessLog) -> Option<Membership> {
        let text = line.body;
        if self.open(process).is_none() {
            self.start(line, task_stage(text), process);
        }
        let symptom = self.open(process)?;
        let peer_keys = [
            "remote rank:",
            "remote rank ",
            "Remote rank:",
            "remoteRank:",
            "peer rank:",
        ];
        name_peer(symptom, line, rank(text, &peer_keys).map(Peer::Rank));
        let Event::Wait(wait) = &mut symptom.event else {
            return None;
        };
        read_tag(text, wait);
        wait.index = wait.index.or(number(text, &["index[", "opIndex:", "opIndex["]));
        wait.count = wait.count.or(number(text, &["count[", "count:"]));
        let group: Name = value(text, &["group:", "group["])?.into();
        wait.group = Some(group.clone());
        Some(Membership {
            group,
            rank: rank(text, &["rankId[", "localRank["])?,
            size: rank(text, &["rankSize["]),
            set_up_at: None,
        })
    }

    fn read_set_up(&mut self, line: &Line, process: &mut ProcessLog) -> bool {
        let text = line.body;
        if text.contains("server get socket timeout") {
            self.add_peer(line, Stage::Gathering, None, process);
        } else if let Some(list) = after(text, "connected rankinfo[") {
            self.add_peer(line, Stage::Gathering, None, process);
            let ranks = regex!(r"\[(\d+)\]").captures_iter(list);
            if let Some(symptom) = self.open(process)
                && let Event::Wait(wait) = &mut symptom.event
            {
                wait.connected
                    .extend(ranks.filter_map(|rank| captured_rank(rank.get(1))));
                wait.connected.truncate(MAX_RANKS as usize);
                symptom.detail.get_or_insert_with(|| line.kept());
            }
        } else {
            return false;
        }
        true
    }

    fn read_link(&mut self, line: &Line, process: &mut ProcessLog) -> bool {
        let text = line.body;
        let row = regex!(r"\|\s*([\da-fA-F.:]+)\((\d+)\)\s*\|.*?([\da-fA-F.:]+)\((\d+)\)");
        if let Some(row) = row.captures(text) {
            if text.contains("time out") || text.contains("no connect") || text.contains("connecting") {
                let peer = Peer::Address(row[1].into(), captured_rank(row.get(2)));
                self.add_peer(line, Stage::Linking, Some(peer), process);
            }
            process.add_address(&row[3]);
            process.likely_rank = process.likely_rank.or(captured_rank(row.get(4)));
        } else if text.contains("socket establish timeout") {
            self.add_peer(line, Stage::Linking, None, process);
        } else if text.contains("connected p2p timeout") {
            let peer = rank(text, &["remote physic id:"]).map(|device| Peer::Device(None, device));
            self.add_peer(line, Stage::Linking, peer, process);
        } else if text.contains("Transport init error") {
            let peer = value(text, &["remoteIpAddr[", "remote_ip_addr["]).map(Peer::of_location);
            self.add_peer(line, Stage::Linking, peer, process);
            self.add_link_tag(text, process);
        } else if regex!(r"cqe err(?:or)? status|EI0013").is_match(text) {
            self.add_peer(line, Stage::Sending, cqe_peer(text), process);
        } else {
            self.add_link_tag(text, process);
            return false;
        }
        true
    }

    /// The errors that follow a failed link name the collective that needed it.
    fn add_link_tag(&self, text: &str, process: &mut ProcessLog) {
        if let Some(symptom) = self.open(process)
            && let Event::Wait(wait) = &mut symptom.event
            && wait.stage == Stage::Linking
        {
            read_tag(text, wait);
        }
    }
}

fn name_peer(symptom: &mut Symptom, line: &Line, peer: Option<Peer>) {
    if let Some(peer) = peer
        && let Event::Wait(wait) = &mut symptom.event
        && wait.peers.len() < MAX_PEERS
        && !wait.peers.contains(&peer)
    {
        wait.peers.push(peer);
        if symptom.line.line != line.number {
            symptom.detail.get_or_insert_with(|| line.kept());
        }
    }
}

fn task_stage(text: &str) -> Stage {
    let is_copy = regex!(r"(?:taskType:?\[|type:)(?:SDMA|Memcpy|Reduce|InlineReduce)|EI0012").is_match(text);
    if is_copy {
        Stage::Copying
    } else {
        Stage::Collective
    }
}

/// A tag is `OPERATION_COMMUNICATOR`, and perhaps more.
fn read_tag(text: &str, wait: &mut Wait) {
    let Some(tag) = value(text, &["tag[", "tag:", "algTag["]).filter(|_| wait.tag.is_none()) else {
        return;
    };
    let operation = tag.split('_').next().unwrap_or_default();
    let operation = operation.trim_start_matches("Hcom").trim_start_matches("Hccl");
    wait.operation = Some(operation.into()).filter(|_| operation.starts_with(char::is_alphabetic));
    wait.tag = Some(fields::cut(tag));
}

fn cqe_peer(text: &str) -> Option<Peer> {
    if let Some(remote) = after(text, "remoteIP{").or(after(text, "Peer information:")) {
        let server = address(remote, &["server[", "server "]).map(Name::from);
        return Some(Peer::Device(
            Some(server?),
            rank(remote, &["deviceId[", "device ID "])?,
        ));
    }
    Some(Peer::Address(
        address(text, &["remoteIP:", "remoteIP[", "ip:"])?.into(),
        None,
    ))
}

/// Reads HCCL's verdict at a time-out, or an event that it logs at once.
pub fn read_heartbeat(line: &Line, process: &mut ProcessLog) {
    if let Some(event) = heartbeat(line.body).filter(|event| !process.has(event)) {
        process.add(line.symptom(event));
    }
}

fn heartbeat(text: &str) -> Option<Event> {
    let forms = regex!(
        r"Location\[IP/ID\]:\[([^\]]+)\]|rank \[([^\]]+)\] status\[[A-Z ]+\] by|server:([^\s,]+/\d+),.*Occurred"
    );
    if !forms.is_match(text) {
        return None;
    }
    let found = forms.captures(text)?;
    let location = found.iter().skip(1).flatten().next()?.as_str();
    // A rank that has timed out is a victim, and a retry that is not possible follows from another error.
    let is_about_a_victim = regex!(r"Notify Wait Error|status\[(?:NOTIFY|OK)|OpRetry Not").is_match(text);
    (!is_about_a_victim).then(|| Event::Heartbeat {
        accused: Peer::of_location(location),
        is_lost: text.contains("Heartbeat Lost") || text.contains("status[LOST]"),
    })
}

fn read_mismatch(line: &Line, process: &mut ProcessLog) -> bool {
    let forms = regex!(r"(?:parameter \[([^\]]*)\],|(\w+) check fail\.) local ?\[([^\]]*)\], remote ?\[");
    let argument = match forms.captures(line.body) {
        Some(found) => {
            let name = found.get(1).or(found.get(2)).map_or("", |name| name.as_str());
            format!("{name} {}", &found[3])
        }
        None if line.body.contains("EI0005") => String::new(),
        None => return false,
    };
    process.add(line.symptom(Event::Mismatch(fields::cut(&argument))));
    true
}
