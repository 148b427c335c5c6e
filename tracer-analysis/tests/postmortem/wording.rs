//! The lines of CANN and of torchrun, in the old and in the current wording.

/// One rank's place in the simulated job.
#[derive(Clone)]
pub struct Identity {
    pub rank: u32,
    pub host: u32,
    pub device: u32,
    pub pid: u32,
}

impl Identity {
    pub fn server(&self) -> String {
        format!("192.0.2.{}", 10 + self.host)
    }

    pub fn address(&self) -> String {
        format!("198.51.{}.{}", self.host, 1 + self.device)
    }
}

/// A rank's place in a communicator.
pub struct Place<'a> {
    pub group: &'a str,
    pub rank: u32,
    pub size: u32,
}

pub fn clock(seconds: i64, format: &str) -> String {
    let time = jiff::Timestamp::from_second(1_780_000_000 + seconds).unwrap();
    time.strftime(format).to_string()
}

pub fn cann(level: &str, module: &str, pid: u32, seconds: i64, message: &str) -> String {
    let time = clock(seconds, "%F-%T");
    format!("[{level}] {module}({pid},python3):{time}.123.456 [source.cc:77] [{pid}]{message}\n")
}

pub fn set_up(is_current: bool, who: &Identity, place: &Place) -> Vec<String> {
    let Place { group, rank, size } = place;
    let (server, address, device) = (who.server(), who.address(), who.device);
    if is_current {
        return vec![
            format!(
                "[Communicator Key Info]identifier[{group}] rankSize[{size}] serverNum[2] moduleNum[2] superPodNum[0]"
            ),
            format!(
                "[LocalRank Key Info]userRank[{rank}] hostIp[{server}] devicePhyId[{device}] server[{server}%eth0] deviceIp[{address}] superPodId[]"
            ),
        ];
    }
    vec![format!(
        "[HCCL_TRACE]SetupAgent rankNum[{size}], rank[{rank}], rootInfo identifier[{group}], server[{server}%eth0], \
         logicDevId[{device}], phydevId[{device}], deviceIp[{address}]"
    )]
}

/// Without a peer, the collective ran as an FFTS+ task.
pub fn notify_timeout(
    is_current: bool,
    place: &Place,
    peer: Option<u32>,
    operation: &str,
    index: u32,
) -> Vec<String> {
    let Place { group, rank, size } = place;
    let stage = if is_current {
        "[TaskExecStage][Timeout][HOST]"
    } else {
        "[TaskExceptionHandler][Callback]"
    };
    let old_index = if is_current {
        String::new()
    } else {
        format!("index[{index}], ")
    };
    let mut lines = vec![format!(
        "{stage}Task run failed, base information is streamID:[3], taskID[507015], tag[{operation}_{group}], {old_index}AlgType(level 0-1-2):[ring]."
    )];
    lines.extend(peer.map(|peer| {
        format!(
            "{stage}Task run failed, para information is notify id:[0x50], stage:[0], remote rank:[{peer}]."
        )
    }));
    lines.push(format!(
        "{stage}Task run failed, groupRank information is group:[{group}], user define information[], rankSize[{size}], rankId[{rank}]."
    ));
    if is_current {
        lines.push(format!("{stage}Task run failed, opData information is timeStamp:[x], deviceId[0], index[{index}], count[64], dataType[int8]."));
    }
    lines
}

pub fn link_timeout(who: &Identity, peer: &Identity) -> Vec<String> {
    vec![
        format!("[Wait][LinkEstablish]wait socket establish timeout, role[0] rank[{}] timeout[120 s]", who.rank),
        "   |  dest_ip(user_rank)  |   dest_port   |  src_ip(user_rank)   |   src_port   |   MyRole   |   Status   |".into(),
        format!("   |  {}({})   |  16666  |   {}({})   |  0  |  server  | time out |   DISABLE  |", peer.address(), peer.rank, who.address(), who.rank),
    ]
}

pub fn cqe_error(is_current: bool, who: &Identity, peer: &Identity) -> String {
    if !is_current {
        return format!(
            "[Heartbeat]cqe err status[12], time:[2026-05-28 00:00:00.0], ip:[{}]",
            peer.address()
        );
    }
    let describe = |end: &Identity| {
        format!(
            "{{server[{}],deviceId[{}],deviceIp[{}]}}",
            end.server(),
            end.device,
            end.address()
        )
    };
    format!(
        "[TaskExecStage][HeartbeatAbnormal][CQE ERROR]cqe error status[12], time:[0], localInfo{}, remoteIP{}",
        describe(who),
        describe(peer)
    )
}

pub fn traceback(rank: u32, exception: &str) -> String {
    let lines = [
        "Traceback (most recent call last):",
        "  File \"/job/train.py\", line 90, in <module>",
        "    main()",
        "  File \"/job/train.py\", line 41, in step",
        "    loss = model(batch).item()",
    ];
    let lines = lines.into_iter().chain(exception.lines());
    lines.map(|line| format!("[rank{rank}]: {line}\n")).collect()
}

/// What torch_npu raises when a collective has timed out.
pub fn victims_exception(who: &Identity, seconds: i64, place: &Place, peer: Option<u32>) -> String {
    let Place { group, rank, size } = place;
    let peer = peer.map_or("unknown".into(), |peer| peer.to_string());
    let time = clock(seconds, "%F-%T");
    format!(
        "RuntimeError: ACL stream synchronize failed, error code:107020\n\
         [ERROR] {time} (PID:{pid}, Device:{}, RankID:{}) ERR00100 PTA call acl api failed\n\
         EI0002: [PID: {pid}] {time}.1.2 No record came from remote rank: [{peer}]. base information: [streamID:[1]]. \
         group information: [group:[{group}], rankSize[{size}], rankId[{rank}]]\n        \
         Possible Cause: an aicore exception, NPU out of memory, or a cqe error status[12] on some NPU.",
        who.device,
        who.rank,
        pid = who.pid,
    )
}

/// `exits` has the first failure first.
pub fn torchrun_summary(host: &str, seconds: i64, exits: &[(&Identity, i32)]) -> String {
    let logger = format!("{} 7 api.py:1]", clock(seconds, "%m%d %T.000"));
    let stopped = exits.iter().filter(|(_, status)| *status == -15);
    let mut text: String = stopped
        .map(|(who, _)| format!("W{logger} Sending process {} closing signal SIGTERM\n", who.pid))
        .collect();
    let (first, status) = exits[0];
    text += &format!(
        "E{logger} failed (exitcode: {status}) local_rank: {} (pid: {}) of binary: python\n",
        first.device, first.pid
    );
    text += "Traceback (most recent call last):\n  File \"/bin/torchrun\", line 8, in <module>\n\
             torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \nFailures:\n";
    for (who, status) in exits.iter().rev() {
        text += &format!(
            "  time      : {}\n  host      : {host}\n  rank      : {} (local_rank: {})\n  exitcode  : {status} (pid: {})\n",
            clock(seconds, "%F_%T"),
            who.rank,
            who.device,
            who.pid
        );
    }
    text
}
