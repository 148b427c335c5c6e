//! Which rank does which part of a job, and the communicators that follow from that, as in Megatron.

use std::collections::BTreeMap;

pub const RANKS_PER_HOST: usize = 8;

/// The size of each kind of parallelism.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tensor: usize,
    pub context: usize,
    pub data: usize,
    pub pipeline: usize,
    /// The experts divide a stage's ranks anew, so this is no factor of the world size.
    pub expert: usize,
    /// The order of ranks is `tp-cp-pp-dp`, and not the default `tp-cp-dp-pp`.
    pub is_data_outermost: bool,
}

/// A rank's index in each kind of parallelism.
#[derive(Clone, Copy)]
pub struct Place {
    pub tensor: usize,
    pub context: usize,
    pub replica: usize,
    pub stage: usize,
    pub expert: usize,
    /// Which of its stage's expert groups the rank is in.
    pub expert_replica: usize,
}

/// What a communicator is used for.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Role {
    Tensor,
    Context,
    Data,
    Expert,
    ExpertData,
    Pipeline,
    Model,
    Embedding,
    World,
    /// torch gives two ranks a communicator of their own for single sends and receives.
    Pair,
}

/// A group of ranks that communicate.
pub struct Communicator {
    pub role: Role,
    /// The global ranks, in rising order.
    pub members: Vec<usize>,
}

/// All communicators of a job that have more than one member. A communicator's id is its index in `all`.
pub struct Communicators {
    pub all: Vec<Communicator>,
    by_rank: Vec<[Option<usize>; Role::OF_GROUPS.len()]>,
    pairs: BTreeMap<[usize; 2], usize>,
}

pub fn host_of(rank: usize) -> usize {
    rank / RANKS_PER_HOST
}

/// Whether traffic among these ranks, which are in order, crosses the network.
pub fn spans_hosts(ranks: &[usize]) -> bool {
    host_of(ranks[0]) != host_of(ranks[ranks.len() - 1])
}

impl Layout {
    pub fn world(&self) -> usize {
        self.tensor * self.context * self.data * self.pipeline
    }

    pub fn place(&self, rank: usize) -> Place {
        let inner_size = self.tensor * self.context;
        let outer = rank / inner_size;
        let (replica, stage) = if self.is_data_outermost {
            (outer / self.pipeline, outer % self.pipeline)
        } else {
            (outer % self.data, outer / self.data)
        };
        let in_stage = rank % inner_size + inner_size * replica;
        Place {
            tensor: rank % self.tensor,
            context: rank / self.tensor % self.context,
            replica,
            stage,
            expert: in_stage % self.expert,
            expert_replica: in_stage / self.expert,
        }
    }

    /// The ranks whose place meets a condition.
    pub fn ranks_where(&self, condition: impl Fn(Place) -> bool) -> Vec<usize> {
        (0..self.world())
            .filter(|&rank| condition(self.place(rank)))
            .collect()
    }

    /// What the members of one communicator have in common, or `None` if the rank is in none with this role.
    fn shared_indices(&self, role: Role, rank: usize) -> Option<[usize; 3]> {
        let place = self.place(rank);
        let pipeline = [place.tensor, place.context, place.replica];
        match role {
            Role::Tensor => Some([place.context, place.replica, place.stage]),
            Role::Context => Some([place.tensor, place.replica, place.stage]),
            Role::Data => Some([place.tensor, place.stage, 0]),
            Role::Expert => Some([place.expert_replica, place.stage, 0]),
            Role::ExpertData => (self.expert > 1).then_some([place.expert, place.stage, 0]),
            Role::Pipeline => Some(pipeline),
            Role::Model => Some([place.context, place.replica, 0]),
            Role::Embedding => (place.stage == 0 || place.stage + 1 == self.pipeline).then_some(pipeline),
            Role::World => Some([0; 3]),
            Role::Pair => None,
        }
    }
}

impl Role {
    /// The roles of which a rank has at most one communicator.
    pub const OF_GROUPS: [Self; 9] = [
        Self::Tensor,
        Self::Context,
        Self::Data,
        Self::Expert,
        Self::ExpertData,
        Self::Pipeline,
        Self::Model,
        Self::Embedding,
        Self::World,
    ];
}

impl Communicator {
    /// The number by which the communicator knows one of its members.
    pub fn number_of(&self, rank: usize) -> usize {
        self.members.binary_search(&rank).expect("the rank is a member")
    }

    /// The member that is `distance` places after `rank`, in a ring.
    pub fn neighbour(&self, rank: usize, distance: isize) -> usize {
        let number = self.number_of(rank) as isize + distance;
        self.members[number.rem_euclid(self.members.len() as isize) as usize]
    }
}

impl Communicators {
    pub fn of(layout: &Layout) -> Self {
        let mut all = Vec::new();
        let mut by_rank = vec![[None; Role::OF_GROUPS.len()]; layout.world()];
        for role in Role::OF_GROUPS {
            let mut groups: BTreeMap<[usize; 3], Vec<usize>> = BTreeMap::new();
            for rank in 0..layout.world() {
                if let Some(indices) = layout.shared_indices(role, rank) {
                    groups.entry(indices).or_default().push(rank);
                }
            }
            for members in groups.into_values().filter(|members| members.len() > 1) {
                for &member in &members {
                    by_rank[member][role as usize] = Some(all.len());
                }
                all.push(Communicator { role, members });
            }
        }

        let mut pairs = BTreeMap::new();
        for (rank, ids) in by_rank.iter().enumerate() {
            for ring in [ids[Role::Pipeline as usize], ids[Role::Context as usize]] {
                let Some(ring) = ring else { continue };
                let next = all[ring].neighbour(rank, 1);
                let members = [rank.min(next), rank.max(next)];
                pairs.entry(members).or_insert_with(|| {
                    all.push(Communicator {
                        role: Role::Pair,
                        members: members.to_vec(),
                    });
                    all.len() - 1
                });
            }
        }
        Self { all, by_rank, pairs }
    }

    /// The id of a rank's communicator with this role.
    pub fn id(&self, role: Role, rank: usize) -> Option<usize> {
        self.by_rank[rank][role as usize]
    }

    /// The members of a rank's communicator with this role. There are none if the rank would be alone in it.
    pub fn members(&self, role: Role, rank: usize) -> &[usize] {
        self.id(role, rank).map_or(&[], |id| &self.all[id].members)
    }

    /// The id of the communicator of two neighbours in a pipeline or in a ring.
    pub fn pair(&self, rank: usize, peer: usize) -> usize {
        self.pairs[&[rank.min(peer), rank.max(peer)]]
    }
}
