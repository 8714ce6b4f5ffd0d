//! A job shares a mapped database with a process outside it, and no commit is lost in silence.

use std::process::Command;

use foreread_tests::Site;

use crate::job::{Job, run_on};

/// Runs each line of its input, and prints the result or the error.
const CONSOLE: &str = "
import fcntl, mmap, os, sqlite3, sys
os.chdir(sys.argv[1])
for line in sys.stdin:
    try: print(eval(line), flush=True)
    except Exception as error: print(error, flush=True)
";

struct Console(Job);

impl Console {
    fn inside(site: &Site, flags: &[&str]) -> Console {
        Console::start(site, run_on(site).args(flags).args(["--", "python3"]))
    }

    fn outside(site: &Site) -> Console {
        Console::start(site, &mut Command::new("python3"))
    }

    fn start(site: &Site, python: &mut Command) -> Console {
        Console(Job::spawn(python.args(["-c", CONSOLE]).arg(&site.source)))
    }

    #[track_caller]
    fn eval(&self, expression: &str) -> String {
        self.0.tell(expression);
        self.0.line()
    }

    /// As LMDB opens each of its files.
    fn map(&self, name: &str, path: &str) {
        self.eval(&format!("({name}_fd := os.open('{path}', os.O_RDWR | os.O_CREAT))"));
        self.eval(&format!("os.ftruncate({name}_fd, 4096)"));
        self.eval(&format!("({name} := mmap.mmap({name}_fd, 4096))[0]"));
    }
}

#[test]
fn without_passthrough_a_later_outsider_sees_every_commit_and_the_jobs_next_is_refused() {
    let site = Site::local();
    let (job, outsider) = (Console::inside(&site, &["--no-passthrough"]), Console::outside(&site));
    let open = "(db := sqlite3.connect('study', isolation_level=None)).execute('pragma journal_mode=wal')";
    let (insert, count) =
        ("db.execute('insert into t values(1)').rowcount", "[*db.execute('select count(*) from t')]");
    job.eval(open);
    job.eval("db.execute('create table t(n)')");
    assert_eq!([(); 3].map(|()| job.eval(insert)), ["1"; 3]);
    outsider.eval(open);
    assert_eq!(outsider.eval(count), "[(3,)]");

    let lock = "fcntl.lockf(os.open('study-shm', os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 120)";
    assert_eq!([(); 2].map(|()| job.eval(lock)), ["[Errno 37] No locks available"; 2]);
    assert_eq!(job.0.finish().matches("refused a commit").count(), 1);
}

#[test]
fn without_passthrough_an_lmdb_commit_is_refused_once_an_outsider_has_come() {
    for (data, lock) in [("data.mdb", "lock.mdb"), ("cache", "cache-lock")] {
        let site = Site::local();
        let (job, outsider) = (Console::inside(&site, &["--no-passthrough"]), Console::outside(&site));
        let open = |console: &Console| {
            console.map("lock", lock);
            console.map("data", data);
            assert_eq!(console.eval("fcntl.lockf(lock_fd, fcntl.LOCK_SH, 1)"), "None");
        };
        let commit = "os.pwrite(data_fd, b'commit', 0)";
        open(&job);
        assert_eq!(job.eval(commit), "6");
        open(&outsider);
        assert_eq!(job.eval(commit), "[Errno 37] No locks available");
        outsider.0.finish();
        assert_eq!(job.eval(commit), "6");
        assert!(job.0.finish().contains("refused a commit"));
    }
}

#[test]
fn an_outsider_that_only_locks_a_mapped_file_is_no_obstacle() {
    let site = Site::local();
    let (job, outsider) = (Console::inside(&site, &["--no-passthrough"]), Console::outside(&site));
    job.map("table", "table");
    assert_eq!(outsider.eval("fcntl.lockf(os.open('table', os.O_RDWR), fcntl.LOCK_EX, 1, 0)"), "None");
    assert_eq!(job.eval("fcntl.lockf(table_fd, fcntl.LOCK_EX, 1, 1)"), "None");
    assert_eq!(job.eval("os.pwrite(table_fd, b'row', 1)"), "3");
    job.0.finish();
}

#[test]
#[ignore = "needs root"]
fn with_passthrough_the_first_file_of_a_new_source_is_the_same_memory() {
    let site = Site::slow(Default::default());
    let (job, outsider) = (Console::inside(&site, &[]), Console::outside(&site));
    job.map("lock", "lock.mdb");
    outsider.map("lock", "lock.mdb");
    job.eval("lock.write(b'x')");
    assert_eq!(outsider.eval("lock[:1]"), "b'x'");
    job.0.finish();
}
