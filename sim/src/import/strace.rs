//! Follows a job through strace's output: its working directories, descriptors, opens and reads.

use std::borrow::Cow;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use anyhow::{Context, bail};
use foreread_text::Line;
use hashbrown::HashMap;
use memchr::memmem;

use super::builder::{Access, Builder, Happened};
use super::lines::{Lines, MAX_LINE_BYTES};
use super::processes::Processes;
use super::quoted;
use super::syscall::{self, Body, Call};

const DAY: Duration = Duration::from_secs(86_400);
const FORKS: [&[u8]; 4] = [b"clone", b"clone3", b"fork", b"vfork"];

/// Where and when a call began.
#[derive(Clone, Copy)]
struct Start {
    line: u64,
    pid: u32,
    time: Option<Duration>,
}

struct Follower {
    processes: Processes,
    /// The start of a line that a notice of strace's broke into.
    interrupted: Vec<u8>,
    unfinished: HashMap<u32, (Start, Vec<u8>)>,
    /// By pid and descriptor. Pid `None` has the latest of any process, which stands in for what a thread or a
    /// child shares with its parent.
    directories: HashMap<(Option<u32>, u64), Vec<u8>>,
    /// The open behind each descriptor of a dataset's file, and the bytes read so far.
    files: HashMap<(u32, u64), (usize, u64)>,
    /// Added to times of day, once midnight has passed.
    days: Duration,
    latest: Duration,
}

pub fn read(lines: &mut Lines, builder: &mut Builder) -> anyhow::Result<()> {
    let mut follower = Follower {
        processes: Processes::new(std::env::current_dir().ok().map(|here| here.into_os_string().into_vec())),
        interrupted: Vec::new(),
        unfinished: HashMap::new(),
        directories: HashMap::new(),
        files: HashMap::new(),
        days: Duration::ZERO,
        latest: Duration::ZERO,
    };
    while let Some(line) = lines.next()? {
        match follower.follow(line, builder) {
            Err(_) if !line.is_ended => {
                builder.warn(format!("line {} is cut off, and is left out", line.number))
            }
            result => result.with_context(|| format!("line {}", line.number))?,
        }
    }
    Ok(())
}

impl Follower {
    fn follow(&mut self, line: &Line, builder: &mut Builder) -> anyhow::Result<()> {
        let mut text = Cow::Borrowed(&line.text[..]);
        if !self.interrupted.is_empty() {
            text = [&std::mem::take(&mut self.interrupted), &line.text[..]].concat().into();
        }
        if let Some(start) = syscall::before_notice(&text).filter(|start| start.len() <= MAX_LINE_BYTES) {
            self.interrupted = start.to_vec();
            return Ok(());
        }
        let Some(prefixed) = syscall::split_prefix(&text) else {
            bail!("{} is not strace's; have it write to its own file with -o", quoted(&line.text));
        };
        let start = Start {
            line: line.number,
            pid: self.processes.identify(prefixed.pid, matches!(prefixed.body, Body::Resumed(_))),
            time: prefixed.time.map(|time| self.unwrap_day(time)),
        };
        let is_fork = |half| syscall::name_of(half).is_some_and(|name| FORKS.contains(&name));
        self.processes.saw(
            start.pid,
            line.number,
            matches!(prefixed.body, Body::Unfinished(half) if is_fork(half)),
        );
        match prefixed.body {
            Body::Whole(call) => return self.call(start, call, builder),
            Body::Unfinished(half) => _ = self.unfinished.insert(start.pid, (start, half.to_vec())),
            // A call that began before strace attached has no first half.
            Body::Resumed(rest) => {
                if let Some((start, half)) = self.unfinished.remove(&start.pid) {
                    return self.call(start, &[&half, rest].concat(), builder);
                }
            }
            Body::Exit => self.processes.exited(start.pid),
            Body::Remark => {}
        }
        Ok(())
    }

    fn unwrap_day(&mut self, time: Duration) -> Duration {
        if time < DAY && self.latest < DAY && time + DAY / 2 < self.latest {
            self.days += DAY;
        }
        self.latest = time;
        time.saturating_add(self.days)
    }

    fn call(&mut self, start: Start, text: &[u8], builder: &mut Builder) -> anyhow::Result<()> {
        let name = syscall::name_of(text).unwrap_or_default();
        let handle: fn(&mut Follower, Start, &Call, &mut Builder) -> anyhow::Result<()> = match name {
            b"open" | b"openat" | b"openat2" => Follower::open,
            b"stat" | b"lstat" | b"fstat" | b"newfstatat" | b"statx" | b"access" | b"faccessat"
            | b"faccessat2" => Follower::stat,
            b"read" | b"pread64" | b"readv" | b"preadv" | b"preadv2" => Follower::read,
            b"chdir" | b"fchdir" => Follower::change_directory,
            b"close" => Follower::close,
            _ => {
                self.follow_process(start.pid, name, text);
                return Ok(());
            }
        };
        let call =
            Call::parse(text).with_context(|| format!("{} is not a whole system call", quoted(text)))?;
        handle(self, start, &call, builder)
    }

    /// These calls name no file of the dataset, so one that does not parse is no error.
    fn follow_process(&mut self, pid: u32, name: &[u8], text: &[u8]) {
        let result = || Call::parse(text)?.value();
        if name == b"execve" && result().is_some() {
            self.processes.executed(pid);
        } else if FORKS.contains(&name)
            && let Some(child) = result().and_then(|child| child.try_into().ok())
        {
            self.processes.forked(pid, child, memmem::find(text, b"CLONE_FS").is_some());
        }
    }

    /// The absolute path that the call names, by a path, a directory and a path, or a descriptor alone.
    fn path(&self, pid: u32, call: &Call) -> Option<Vec<u8>> {
        let first = call.arguments[0];
        let (base, path) = match syscall::string(first) {
            Some(path) => (&b"AT_FDCWD"[..], path),
            None => (first, call.arguments.get(1).map_or(Some(Vec::new()), |path| syscall::string(path))?),
        };
        if path.starts_with(b"/") {
            return Some(path);
        }
        let known = || match syscall::descriptor(base) {
            Some(descriptor) => {
                [Some(pid), None].iter().find_map(|&pid| self.directories.get(&(pid, descriptor))).cloned()
            }
            None => self.processes.directory(pid),
        };
        let directory = syscall::annotated_path(base).or_else(known)?;
        Some([&directory[..], b"/", &path].concat())
    }

    fn open(&mut self, start: Start, call: &Call, builder: &mut Builder) -> anyhow::Result<()> {
        let Some(descriptor) = call.value() else { return self.stat(start, call, builder) };
        self.files.remove(&(start.pid, descriptor));
        let Some(path) = self.path(start.pid, call).or_else(|| call.result_path()) else { return Ok(()) };
        let flags = call.arguments.iter().skip(1).find(|argument| !argument.starts_with(b"\"")).copied();
        let has = |flag: &str| memmem::find(flags.unwrap_or_default(), flag.as_bytes()).is_some();
        // Through a link, only the path that the kernel resolved may lie under the root.
        let resolved = call.result_path().filter(|_| !builder.is_wanted(&path));
        let happened = if has("O_DIRECTORY") { Happened::List } else { Happened::Open };
        if !(has("O_WRONLY") || has("O_RDWR") || has("O_PATH")) {
            let access = Access { at: start.time, thread: start.pid, waited: call.took(), bytes: None };
            if let Some(open) =
                builder.add_traced(start.line, resolved.as_ref().unwrap_or(&path), happened, access)?
            {
                self.files.insert((start.pid, descriptor), (open, 0));
            }
        }
        self.directories.insert((None, descriptor), path.clone());
        self.directories.insert((Some(start.pid), descriptor), path);
        Ok(())
    }

    fn file(&mut self, pid: u32, call: &Call) -> Option<&mut (usize, u64)> {
        self.files.get_mut(&(pid, syscall::descriptor(call.arguments[0])?))
    }

    fn stat(&mut self, start: Start, call: &Call, builder: &mut Builder) -> anyhow::Result<()> {
        let is_of_descriptor =
            call.arguments.get(1).and_then(|path| syscall::string(path)).is_none_or(|path| path.is_empty());
        if call.found_nothing()
            && let Some(path) = self.path(start.pid, call)
        {
            let access = Access { at: start.time, thread: start.pid, ..Access::default() };
            builder.add_traced(start.line, &path, Happened::Miss, access)?;
        } else if is_of_descriptor && let Some(&mut (open, _)) = self.file(start.pid, call) {
            let access = builder.access(open);
            access.bytes = access.bytes.max(call.file_size());
        }
        Ok(())
    }

    fn read(&mut self, start: Start, call: &Call, builder: &mut Builder) -> anyhow::Result<()> {
        if let Some((open, bytes)) = self.file(start.pid, call) {
            *bytes = bytes.saturating_add(call.value().unwrap_or(0));
            let access = builder.access(*open);
            access.waited = access.waited.saturating_add(call.took());
        }
        Ok(())
    }

    fn close(&mut self, start: Start, call: &Call, builder: &mut Builder) -> anyhow::Result<()> {
        let closed = syscall::descriptor(call.arguments[0])
            .and_then(|descriptor| self.files.remove(&(start.pid, descriptor)));
        if let Some((open, bytes @ 1..)) = closed {
            builder.access(open).bytes.get_or_insert(bytes);
        }
        Ok(())
    }

    fn change_directory(&mut self, start: Start, call: &Call, _: &mut Builder) -> anyhow::Result<()> {
        if let Some(path) = self.path(start.pid, call).filter(|_| call.value().is_some()) {
            self.processes.change_directory(start.pid, super::root::normal(&path));
        }
        Ok(())
    }
}
