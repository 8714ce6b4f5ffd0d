//! Finds a trace's epochs without the predictor's help, so that every policy is judged on the same ones.
//!
//! A pass over the data ends where all readers are replaced, or where files suddenly start to repeat. A pass
//! that is tiny or reads other directories (validation) joins the epoch before it, and a scan in name order
//! ahead of shuffled epochs is set-up.

use std::ops::Range;

use foreread_predictor::FileId;
use hashbrown::{HashMap, HashSet};

use crate::recording::{Opened, Recording};

/// A thread with fewer opens is no loader's worker: it reads a config file, say.
const WORKER_OPENS: usize = 8;
/// How many opens show whether a repeat is a new epoch or a stray.
const WINDOW: usize = 256;

/// The first and last open of each thread that reads enough to be a worker.
pub fn workers(opens: &[Opened]) -> HashMap<u32, Range<usize>> {
    let mut threads: HashMap<u32, (Range<usize>, usize)> = HashMap::new();
    for (i, open) in opens.iter().enumerate() {
        let (span, count) = threads.entry(open.reader.thread).or_insert((i..i, 0));
        (span.end, *count) = (i + 1, *count + 1);
    }
    threads
        .into_iter()
        .filter(|(_, (_, count))| *count >= WORKER_OPENS)
        .map(|(id, (span, _))| (id, span))
        .collect()
}

/// The opens at which a worker starts while no other is alive.
pub fn handovers(workers: &HashMap<u32, Range<usize>>) -> Vec<usize> {
    let mut spans: Vec<&Range<usize>> = workers.values().collect();
    spans.sort_unstable_by_key(|span| span.start);
    let mut alive_until = 0;
    let mut starts = Vec::new();
    for span in spans {
        if span.start >= alive_until {
            starts.push(span.start);
        }
        alive_until = alive_until.max(span.end);
    }
    starts
}

/// Cuts `0..len` at each of `cuts`, which ascend. No piece is empty.
pub fn pieces(cuts: impl IntoIterator<Item = usize>, len: usize) -> Vec<Range<usize>> {
    let mut start = 0;
    let ends = cuts.into_iter().chain([len]);
    ends.map(|end| std::mem::replace(&mut start, end)..end).filter(|piece| !piece.is_empty()).collect()
}

/// The opens of each epoch. Those before the first are set-up.
pub fn find(recording: &Recording) -> Vec<Range<usize>> {
    let (opens, tree) = (&recording.opens, &recording.tree);
    let passes = passes(opens);
    let Some(longest) = passes.iter().map(Range::len).max() else { return Vec::new() };
    let is_substantial = |pass: &Range<usize>| pass.len() * 20 >= longest;
    let first_shuffled = passes.iter().position(|pass| is_substantial(pass) && !is_scan(recording, pass));
    let training = &passes[first_shuffled.unwrap_or(0)..];
    let Some(main) = training.iter().max_by_key(|pass| pass.len()) else { return Vec::new() };
    let directories: HashSet<_> = opens[main.clone()].iter().map(|open| tree.parent(open.file)).collect();
    let is_epoch = |pass: &&Range<usize>| {
        let sample = || opens[(*pass).clone()].iter().step_by(pass.len().div_ceil(WINDOW));
        let alike = sample().filter(|open| directories.contains(&tree.parent(open.file))).count();
        pass.len() * 20 >= main.len() && alike * 2 >= sample().count()
    };
    let starts: Vec<usize> = training.iter().filter(is_epoch).map(|pass| pass.start).collect();
    let mut epochs = pieces(starts.iter().copied(), opens.len());
    epochs.retain(|epoch| starts.first().is_none_or(|&first| epoch.start >= first));
    epochs
}

/// Whether each thread goes through each directory by name.
fn is_scan(recording: &Recording, pass: &Range<usize>) -> bool {
    let tree = &recording.tree;
    let mut last: HashMap<(u32, Option<FileId>), FileId> = HashMap::new();
    let (mut ascending, mut pairs) = (0, 0);
    for open in recording.opens[pass.clone()].iter().take(64 * WINDOW) {
        let before = last.insert((open.reader.thread, tree.parent(open.file)), open.file);
        if let Some(before) = before.filter(|&before| before != open.file) {
            pairs += 1;
            ascending += usize::from(tree.name(before) < tree.name(open.file));
        }
    }
    pairs >= WORKER_OPENS && ascending * 10 >= pairs * 9
}

fn passes(opens: &[Opened]) -> Vec<Range<usize>> {
    let ids = opens.iter().map(|open| open.file.index() + 1).max().unwrap_or(0);
    // One more than the position of each file's latest open.
    let mut latest = vec![0u32; ids];
    let mut handovers = handovers(&workers(opens)).into_iter().peekable();
    let mut cuts = Vec::new();
    let (mut start, mut repeats, mut next_test) = (0, 0, 0);
    for (i, open) in opens.iter().enumerate() {
        let is_repeat = |at: usize| {
            let before = latest[opens[at].file.index()] as usize;
            before > start && !is_reopened(opens, before - 1, at)
        };
        let mut is_cut = handovers.next_if_eq(&i).is_some();
        if !is_cut && is_repeat(i) {
            if i >= next_test {
                let window = i..opens.len().min(i + ((i - start) / 2).clamp(2, WINDOW));
                let ahead = window.clone().filter(|&at| is_repeat(at)).count();
                let nearly_all = ahead >= 2 && ahead * 10 >= window.len() * 9;
                // A node with a few ranks of many repeats only a share of its files.
                let sudden = ahead >= 8 && ahead * (i - start) >= 20 * (repeats + 1) * window.len();
                is_cut = nearly_all || sudden;
                next_test = i + window.len() / 8;
            }
            repeats += 1;
        }
        if is_cut {
            cuts.push(i);
            (start, repeats) = (i, 0);
        }
        latest[open.file.index()] = i as u32 + 1;
    }
    pieces(cuts, opens.len())
}

/// Whether the open at `again` only takes a second look at the file that its thread has just read.
fn is_reopened(opens: &[Opened], first: usize, again: usize) -> bool {
    let thread = opens[again].reader.thread;
    let is_other_file = |open: &&Opened| open.reader.thread == thread && open.file != opens[again].file;
    // Hidden threads share one id, so other readers' opens may come between.
    let allowed = if thread == 0 { 4 } else { 1 };
    opens[first].reader.thread == thread
        && again - first <= WINDOW
        && opens[first..again].iter().filter(is_other_file).nth(allowed).is_none()
}
