//! Makes up a job from a description: an `ImageFolder` dataset, read in the order of a known loader.

use anyhow::ensure;
use fixedbitset::FixedBitSet;
use foreread_predictor::order::Order;
use foreread_predictor::{Event, FileId, Kind, ListedEntry, Reader, UserId, disk_cost};
use foreread_proto::units::format_count;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Deal, Job, Scripted, Timing};
use crate::counted;
use crate::recording::MAX_OPENS;

/// About what ImageNet has in a class.
const FILES_IN_A_DIRECTORY: u32 = 1000;
/// Over all simulated nodes, each of which keeps its own tables. It is about 16 GB of memory.
const MAX_FILES: u64 = 64_000_000;
const MAX_WORKERS: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Loader {
    /// DistributedSampler, with set_epoch
    Distributed,
    /// shuffle=True, with generator= seeded
    Generator,
    /// shuffle=True, with a new and unknown seed each epoch
    Unseeded,
    /// No shuffle
    Scan,
    /// An order that no search finds, the same each epoch
    Repeat,
    /// An order that no search finds, new each epoch
    Opaque,
}

#[derive(Clone, Debug)]
pub struct Description {
    pub loader: Loader,
    pub files: u32,
    /// The mean. Sizes are spread evenly from half of it to one and a half times it.
    pub file_size: u64,
    pub epochs: u32,
    pub seed: u64,
    pub nodes: u32,
    /// The others are taken to behave as these do, and to take their share of the NAS.
    pub simulated_nodes: u32,
}

impl Default for Description {
    fn default() -> Self {
        let (loader, file_size) = (Loader::Distributed, super::FILE_SIZE);
        Description { loader, files: 20_000, file_size, epochs: 3, seed: 0, nodes: 1, simulated_nodes: 4 }
    }
}

impl Description {
    /// A number that looks random, and depends only on the seed and `key`.
    fn noise(&self, key: u64) -> u64 {
        xxh3_64_with_seed(&key.to_le_bytes(), self.seed)
    }

    fn order(&self, epoch: u64) -> Vec<u32> {
        let n = self.files;
        let unseeded = |key: u64| Order::torch(self.noise(!key), 0).indices(n);
        // One shuffle of another is the shuffle of no seed.
        let opaque = |epoch: u64| {
            let (inner, outer) = (unseeded(2 * epoch), unseeded(2 * epoch + 1));
            outer.iter().map(|&i| inner[i as usize]).collect()
        };
        match self.loader {
            Loader::Distributed => Order::torch(self.seed.wrapping_add(epoch), 0).indices(n),
            Loader::Generator => Order::torch(self.seed, 2 + 2 * u64::from(n) * epoch).indices(n),
            Loader::Unseeded => unseeded(epoch),
            Loader::Scan => (0..n).collect(),
            Loader::Repeat => opaque(0),
            Loader::Opaque => opaque(epoch),
        }
    }

    /// Lists the dataset in the job's script, and returns the id of its first file. The rest follow in order.
    fn add_dataset(&self, job: &mut Job) -> u32 {
        let dirs = self.files.div_ceil(FILES_IN_A_DIRECTORY);
        let first_file = 1 + dirs;
        let mut list = |dir: u32, entries: Vec<ListedEntry>| {
            let (dir, reader) = (FileId(dir), Reader { thread: 1, user: UserId(0) });
            job.listings.insert(dir, job.script.len());
            let events = [Event::Listing { dir, entries }, Event::Listed { dir, reader }];
            job.script.extend(events.map(|event| Scripted {
                lead: 0,
                before_phase: true,
                delay: None,
                event,
            }));
        };
        let entry =
            |id, name: String, kind| ListedEntry { id: FileId(id), name: name.into_bytes().into(), kind };
        list(0, (0..dirs).map(|dir| entry(1 + dir, format!("n{dir:05}"), Kind::Dir)).collect());
        for dir in 0..dirs {
            let files = dir * FILES_IN_A_DIRECTORY..self.files.min((dir + 1) * FILES_IN_A_DIRECTORY);
            list(
                1 + dir,
                files.map(|i| entry(first_file + i, format!("n{dir:05}_{i:08}.jpg"), Kind::File)).collect(),
            );
        }
        let sizes = (0..self.files).map(|i| self.file_size / 2 + self.noise(i.into()) % (self.file_size + 1));
        job.sizes = std::iter::repeat_n(0, first_file as usize).chain(sizes).collect();
        job.dataset_files = self.files.into();
        job.dataset_bytes = job.sizes[first_file as usize..].iter().map(|&size| disk_cost(size)).sum();
        first_file
    }

    fn check(&self, nodes: u32, ranks: u64, workers: u32) -> anyhow::Result<()> {
        let files = u64::from(self.files);
        ensure!(
            files > 0 && self.epochs > 0 && nodes > 0,
            "a job needs a file, an epoch and a node at least"
        );
        ensure!(self.file_size <= 100 << 30, "--file-size is past the limit of 100 GiB");
        ensure!(
            files * u64::from(nodes) <= MAX_FILES,
            "--files times --simulated-nodes is past the limit of {}; lower either",
            format_count(MAX_FILES)
        );
        ensure!(
            files * u64::from(self.epochs) <= MAX_OPENS as u64,
            "--files times --epochs is past the limit of {} opens; lower either",
            format_count(MAX_OPENS as u64)
        );
        ensure!(
            ranks <= files,
            "there are more ranks ({ranks}) than files; raise --files, or lower --nodes or --ranks"
        );
        ensure!(
            ranks * u64::from(workers) <= MAX_WORKERS,
            "the job is past the limit of {} workers; lower --workers, --ranks or --nodes",
            format_count(MAX_WORKERS)
        );
        Ok(())
    }

    pub fn generate(&self, timing: &Timing) -> anyhow::Result<Job> {
        let (deal, ranks_on_a_node) = (Deal::new(timing), timing.ranks.unwrap_or(1));
        let nodes = self.nodes.min(self.simulated_nodes);
        let world = u64::from(self.nodes) * u64::from(ranks_on_a_node);
        self.check(nodes, world, deal.workers)?;
        let mut job = Job { nodes, all_nodes: self.nodes, ..Job::default() };
        let first_file = self.add_dataset(&mut job);
        for epoch in 0..self.epochs {
            let order = self.order(epoch.into());
            // As DistributedSampler deals: by sample, padded from the start of the order.
            let share = |i: u32| {
                let node = u64::from(i % nodes) * u64::from(self.nodes) / u64::from(nodes);
                let rank = node as usize * ranks_on_a_node as usize + (i / nodes) as usize;
                let positions =
                    (0..order.len().div_ceil(world as usize)).map(|turn| turn * world as usize + rank);
                positions.map(|at| FileId(first_file + order[at % order.len()])).collect()
            };
            let shares: Vec<Vec<FileId>> = (0..nodes * ranks_on_a_node).map(share).collect();
            if epoch == 0 {
                let mut is_here = FixedBitSet::with_capacity(job.sizes.len());
                is_here.extend(shares.iter().flatten().map(|file| file.index()));
                let files = order.iter().map(|&index| FileId(first_file + index));
                job.read_elsewhere = files.filter(|file| !is_here.contains(file.index())).collect();
            }
            deal.add_epoch(&mut job, &shares);
        }
        job.summary =
            format!("{} on each node, each with {}", counted(ranks_on_a_node.into(), "rank"), deal.summary());
        Ok(job)
    }
}
