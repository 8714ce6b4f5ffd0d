//! The working directory of each process and thread in strace's output.
//!
//! A child starts in its parent's directory. Where the trace leaves out the calls that start children, the parent
//! is taken to be the living process that made the latest call.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;

/// strace gives no pid while it follows only one process, unless it writes to a file.
const UNNAMED: u32 = 0;
/// With `-qq`, strace reports no exits. Past this many processes, the one that has been quiet longest is forgotten.
const MAX_LIVING: usize = 4096;

/// Threads share one.
type Directory = Rc<RefCell<Option<Vec<u8>>>>;

struct Process {
    directory: Directory,
    /// Its start was not seen, so it may be a thread or a process. It shares its directory until it acts alone.
    is_guessed: bool,
    /// It is in a call that starts a child, whose first lines may come before that call's result.
    is_forking: bool,
    last_line: u64,
}

#[derive(Default)]
pub struct Processes {
    living: HashMap<u32, Process>,
    first_directory: Option<Vec<u8>>,
    /// The pid of the process that began as [`UNNAMED`], once it has shown.
    first_pid: Option<u32>,
    has_seen_fork: bool,
}

impl Processes {
    pub fn new(first_directory: Option<Vec<u8>>) -> Processes {
        Processes { first_directory, ..Processes::default() }
    }

    /// One id for each process, although strace prints its pid on some lines and not on others.
    pub fn identify(&mut self, pid: u32, is_resumed: bool) -> u32 {
        if pid == UNNAMED && self.living.len() == 1 && self.has_seen_fork {
            return self.living.keys().copied().next().unwrap_or(pid);
        }
        if self.first_pid.is_none() && self.living.contains_key(&UNNAMED) && !self.living.contains_key(&pid) {
            let may_be_child = !self.has_seen_fork || self.living.values().any(|other| other.is_forking);
            self.first_pid = (is_resumed || !may_be_child).then_some(pid);
        }
        if self.first_pid == Some(pid) { UNNAMED } else { pid }
    }

    /// Notes a line of the process's. Call it before the methods below.
    pub fn saw(&mut self, pid: u32, line: u64, is_forking: bool) {
        if let Some(process) = self.living.get_mut(&pid) {
            (process.last_line, process.is_forking) = (line, is_forking);
            return;
        }
        let parent = self.living.values().max_by_key(|process| (process.is_forking, process.last_line));
        let first = || Rc::new(RefCell::new(self.first_directory.clone()));
        let directory = parent.map_or_else(first, |parent| Rc::clone(&parent.directory));
        self.add(pid, Process { directory, is_guessed: parent.is_some(), is_forking, last_line: line });
    }

    pub fn forked(&mut self, parent: u32, child: u32, shares_directory: bool) {
        self.has_seen_fork = true;
        let Some(&Process { directory: ref shared, last_line, .. }) = self.living.get(&parent) else {
            return;
        };
        let directory = if shares_directory { Rc::clone(shared) } else { Rc::new(RefCell::clone(shared)) };
        if self.living.get(&child).is_none_or(|child| child.is_guessed) {
            self.add(child, Process { directory, is_guessed: false, is_forking: false, last_line });
        }
    }

    fn add(&mut self, pid: u32, process: Process) {
        if self.living.len() >= MAX_LIVING
            && let Some((&quietest, _)) = self.living.iter().min_by_key(|(_, process)| process.last_line)
        {
            self.living.remove(&quietest);
        }
        self.living.insert(pid, process);
    }

    /// The process runs a new program, so it is no thread.
    pub fn executed(&mut self, pid: u32) {
        if let Some(process) = self.living.get_mut(&pid).filter(|process| process.is_guessed) {
            process.directory = Rc::new(RefCell::clone(&process.directory));
            process.is_guessed = false;
        }
    }

    pub fn exited(&mut self, pid: u32) {
        self.living.remove(&pid);
    }

    pub fn change_directory(&mut self, pid: u32, path: Vec<u8>) {
        // Shells change directory in a child all the time, and threads hardly ever.
        self.executed(pid);
        if let Some(process) = self.living.get(&pid) {
            process.directory.replace(Some(path));
        }
    }

    pub fn directory(&self, pid: u32) -> Option<Vec<u8>> {
        self.living.get(&pid)?.directory.borrow().clone()
    }
}
