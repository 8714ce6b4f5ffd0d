//! What a replay did over time, thinned out to what a chart can show.

use foreread_predictor::tree::Tree;
use foreread_predictor::{Event, FileId, Served, Time};
use foreread_proto::trace::Record;

use crate::Job;

/// More dots than this make a page slow, and show nothing more.
const MAX_DOTS: usize = 4000;
const BUCKETS: usize = 512;

pub struct Timeline {
    tree: Tree,
    /// Each bucket's length, in seconds. It doubles whenever the replay outgrows them.
    bucket: f64,
    /// Seconds that readers waited within each.
    waited: Vec<f64>,
    opens: Vec<(f64, FileId, Served)>,
    seen: usize,
    keep_every: usize,
}

impl Timeline {
    pub fn new(job: &Job) -> Timeline {
        // An odd stride does not beat against batch sizes.
        let keep_every = (job.opens.len() / job.nodes as usize).div_ceil(MAX_DOTS) | 1;
        Timeline {
            tree: Tree::default(),
            bucket: 0.001,
            waited: vec![0.0; BUCKETS],
            opens: Vec::new(),
            seen: 0,
            keep_every,
        }
    }

    pub fn hear(&mut self, at: Time, record: &Record) {
        let Record::Event(event) = record else { return };
        self.tree.apply(event);
        match *event {
            Event::Open { file, served, .. } => {
                if self.seen.is_multiple_of(self.keep_every) {
                    self.opens.push((at.as_secs_f64(), file, served));
                }
                self.seen += 1;
            }
            Event::Close { waited, .. } => {
                self.add_wait(at.saturating_sub(waited).as_secs_f64(), at.as_secs_f64())
            }
            _ => {}
        }
    }

    fn add_wait(&mut self, start: f64, end: f64) {
        while (end / self.bucket) as usize >= BUCKETS {
            self.waited = self.waited.chunks(2).map(|pair| pair.iter().sum()).collect();
            self.waited.resize(BUCKETS, 0.0);
            self.bucket *= 2.0;
        }
        for i in (start / self.bucket) as usize..=(end / self.bucket) as usize {
            self.waited[i] += end.min((i + 1) as f64 * self.bucket) - start.max(i as f64 * self.bucket);
        }
    }

    /// How many readers were waiting, on average, around each time.
    pub fn readers_waiting(&self) -> impl Iterator<Item = (f64, f64)> {
        self.waited
            .iter()
            .enumerate()
            .map(|(i, waited)| ((i as f64 + 0.5) * self.bucket, waited / self.bucket))
    }

    /// A sample of the opens, each with its file's place among all known files by path.
    pub fn opens(&self) -> Vec<(f64, f64, Served)> {
        let is_file =
            |id: &FileId| self.tree.kind(*id).is_some_and(|kind| kind != foreread_predictor::Kind::Dir);
        let mut files: Vec<FileId> = (0..self.tree.id_limit()).map(FileId).filter(is_file).collect();
        files.sort_by_cached_key(|&file| self.tree.path(file));
        let mut index = vec![0; self.tree.id_limit() as usize];
        files.iter().zip(0u32..).for_each(|(file, place)| index[file.index()] = place);
        let place = |file: FileId| index.get(file.index()).map_or(0.0, |&place| f64::from(place));
        self.opens.iter().map(|&(at, file, served)| (at, place(file), served)).collect()
    }
}
