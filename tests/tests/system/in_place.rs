//! The mount at the source's own path: for one job, and for the whole machine.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use foreread_tests::{Account, Mount, Site, User, binary, eventually, foreread, run, succeed};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const MEMBER: User = User { id: 1000, groups: &[TEAM] };
const TEAM: u32 = 2000;

fn site_with_file() -> Site {
    let site = Site::remote();
    site.put("train/file", b"data\n");
    site
}

/// The script has the source as `$1`, and foreread as `$2`.
fn run_script(site: &Site, script: &str) -> Command {
    let mut command = foreread();
    command.arg("run").arg(&site.source).arg("--cache-dir").arg(&site.cache);
    command.args(["--", "sh", "-ec", script, "sh"]).arg(&site.source).arg(binary());
    command
}

fn status(path: &Path) -> Value {
    serde_json::from_str(&succeed(foreread().arg("status").arg(path).arg("--json"))).unwrap()
}

fn complaint(command: &mut Command) -> String {
    let output = run(command);
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8(output.stderr).unwrap()
}

fn mount_table_names(path: &Path) -> bool {
    fs::read_to_string("/proc/self/mountinfo").unwrap().contains(path.to_str().unwrap())
}

fn is_free(cache: &Path) -> bool {
    File::open(cache).unwrap().try_lock().is_ok()
}

/// The process whose input is the cache directory's lock, and that runs `foreread VERB`.
fn process(site: &Site, verb: &str) -> Option<Pid> {
    let mut pids =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|e| e.file_name().to_str()?.parse().ok());
    let found = pids.find(|pid: &i32| {
        fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|to| to == site.cache)
            && fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|words| words.split('\0').nth(1) == Some(verb))
    });
    found.and_then(Pid::from_raw)
}

fn restart_server(site: &Site) {
    kill_process(process(site, "serve").unwrap(), Signal::KILL).unwrap();
    eventually("the server is back", || {
        let output = run(foreread().arg("status").arg(&site.cache).arg("--json"));
        serde_json::from_slice::<Value>(&output.stdout).is_ok_and(|status| status["restarts"] == 1)
    });
}

/// A job that prints the first line of each file that it is told, and ends when this is dropped.
struct Job(Child, BufReader<ChildStdout>);

impl Job {
    fn start(site: &Site) -> Job {
        Job::with_ttl(site, "")
    }

    fn with_ttl(site: &Site, ttl: &str) -> Job {
        let mut command = run_script(site, r#"while read -r name; do timeout 60 head -n 1 "$1/$name"; done"#);
        command.env("FOREREAD_METADATA_TTL", ttl);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Job(child, output)
    }

    fn read(&mut self, name: &str) -> String {
        writeln!(self.0.stdin.as_ref().unwrap(), "{name}").unwrap();
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        line
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

#[test]
fn every_way_to_name_a_file_leads_through_the_cache() {
    let site = site_with_file();
    symlink(site.source.join("train/file"), site.behind("inner")).unwrap();
    symlink(site.source.join("train"), site.scratch("outer")).unwrap();
    let script = r#"cat "$1/train/file" file ../inner "$OUTER/file" >/dev/null
                    echo saved >../checkpoint
                    "$2" status . --json"#;
    let mut command = run_script(&site, script);
    command.current_dir(site.source.join("train")).env("OUTER", site.scratch("outer"));
    let status: Value = serde_json::from_str(&succeed(&mut command)).unwrap();
    assert_eq!(status["totals"]["opens"], 4);
    assert_eq!(status["mountpoint"], status["source"]);
    assert_eq!(fs::read(site.behind("checkpoint")).unwrap(), b"saved\n");
    assert!(is_free(&site.cache) && !mount_table_names(&site.cache));
}

#[test]
fn only_the_job_sees_the_mount_but_it_can_be_watched_from_outside() {
    let site = site_with_file();
    let mut job = Job::start(&site);
    assert_eq!(job.read("train/file"), "data\n");
    eventually("this namespace has no trace of it", || !mount_table_names(&site.cache));
    assert_eq!(fs::read(site.source.join("train/file")).unwrap(), b"data\n");
    assert_eq!(status(&site.source.join("train"))["totals"]["opens"], 1);
    assert!(complaint(foreread().arg("unmount").arg(&site.source)).contains("stop the job"));
    assert!(complaint(&mut site.mount_command(&[])).contains("is in use by the mount at"));
}

#[test]
fn two_mounts_of_one_source_are_told_apart_by_their_caches() {
    let mut site = site_with_file();
    let mut first = Job::start(&site);
    site.cache = site.scratch("second-cache");
    let mut second = Job::with_ttl(&site, "1h");
    assert_eq!(
        [first.read("train/file"), second.read("train/file"), second.read("train/file")],
        ["data\n"; 3]
    );
    assert!(complaint(foreread().arg("status").arg(&site.source)).contains(site.cache.to_str().unwrap()));
    assert_eq!(status(&site.cache)["totals"]["opens"], 2);
}

#[test]
fn a_job_reads_on_through_a_restart_of_the_server() {
    let site = site_with_file();
    site.put("later", b"more\n");
    let mut job = Job::start(&site);
    assert_eq!(job.read("train/file"), "data\n");
    restart_server(&site);
    assert_eq!(job.read("later"), "more\n");
    assert_eq!(status(&site.source)["totals"]["opens"], 1);
}

#[test]
fn a_process_that_outlives_the_job_gets_the_bare_source_back() {
    let site = site_with_file();
    let script = r#"(for i in $(seq 600); do [ -e "$GO" ] && break; sleep 0.1; done; cp "$1/train/file" "$GO.copy") &"#;
    succeed(run_script(&site, script).env("GO", site.scratch("go")));
    assert!(is_free(&site.cache));
    fs::write(site.scratch("go"), "").unwrap();
    eventually("it reads the source", || {
        fs::read(site.scratch("go.copy")).is_ok_and(|copy| copy == b"data\n")
    });
}

#[test]
fn a_killed_run_leaves_nothing_behind() {
    let site = site_with_file();
    assert_eq!(run(&mut run_script(&site, "kill -9 $PPID")).status.code(), None);
    eventually("the mount ends", || is_free(&site.cache) && !mount_table_names(&site.cache));
}

#[test]
fn a_source_that_is_a_foreread_mount_is_not_mounted_again() {
    let site = site_with_file();
    let mount = site.mount(&[]);
    let mut command = foreread();
    command.arg("run").arg(mount.path("train")).arg("--cache-dir").arg(site.scratch("unused"));
    assert_eq!(succeed(command.args(["--", "cat"]).arg(mount.path("train/file"))), "data\n");
    assert_eq!(mount.total("opens"), 1);
    assert!(!site.scratch("unused").exists());
}

#[test]
fn without_a_source_each_network_mount_is_offered_as_a_command() {
    let site = Site::slow(Default::default());
    site.put("it's here", b"data");
    let mut command = foreread();
    command
        .arg("run")
        .arg("--cache-dir")
        .arg(&site.cache)
        .args(["--", "cat"])
        .arg(site.source.join("it's here"));
    let output = run(&mut command);
    assert_eq!(output.status.code(), Some(2));
    let offers = String::from_utf8(output.stdout).unwrap();
    let offer =
        offers.lines().find(|line| line.contains(&format!(" run {} ", site.source.display()))).unwrap();
    assert_eq!(succeed(Command::new("sh").args(["-c", offer])), "data");
    assert!(site.cache.exists());
}

#[test]
#[ignore = "needs root"]
fn a_user_keeps_their_id_groups_and_devices_and_gains_no_rights() {
    let mut site = site_with_file();
    site.cache = site.scratch("home/cache");
    site.put("team/notes", b"ours\n");
    site.put("private", b"root's\n");
    let script = r#"id -u; grep CapEff /proc/self/status; cat "$1/team/notes"; head -c 1 zero | wc -c
                    echo more >>"$1/team/notes"; echo new >"$1/team/new"; mv "$1/team/notes" "$1/team/moved"
                    cat "$1/private" 2>/dev/null || echo denied
                    ./foreread status "$1" | grep -c "^Mount""#;
    let account = Account::new(&site, MEMBER);
    let mut command = account.foreread(&run_script(&site, script));
    let device = site.scratch("home/zero");
    mknodat(CWD, &device, FileType::CharacterDevice, Mode::empty(), makedev(1, 5)).unwrap();
    let of_team = [(device, 0o660), (site.behind("team"), 0o2770), (site.behind("team/notes"), 0o660)];
    for (path, mode) in of_team.into_iter().chain([(site.behind("private"), 0o600)]) {
        chown(&path, Some(0), Some(TEAM)).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
    }
    assert_eq!(succeed(&mut command), "1000\nCapEff:\t0000000000000000\nours\n1\ndenied\n1\n");
    assert_eq!(fs::read(site.behind("team/moved")).unwrap(), b"ours\nmore\n");
    let new = fs::metadata(site.behind("team/new")).unwrap();
    assert_eq!((new.uid(), new.gid()), (MEMBER.id, TEAM));
}

#[test]
#[ignore = "needs root"]
fn a_user_who_gets_no_namespace_is_given_a_command_that_works() {
    let mut site = site_with_file();
    site.cache = site.scratch("home/cache");
    // The kernel refuses a user namespace to a process in a chroot.
    let in_chroot = |site: &Site, script: &str| {
        let mut command = Command::new("unshare");
        let setup = r#"mkdir -p "$1" && mount --rbind / "$1" && mount --bind home/fuse "$1/dev/fuse" &&
                       exec chroot --userspec 1000:1000 "$1" sh -c "$2""#;
        command.args(["--mount", "sh", "-c", setup, "sh"]).arg(site.scratch("root")).arg(script);
        command.current_dir(site.scratch("")).env("TMPDIR", site.scratch("home"));
        command
    };
    let account = Account::new(&site, MEMBER);
    let program = account.home.join("foreread").display().to_string();
    let typed =
        format!("{program} run {} --cache-dir {} -- echo ran", site.source.display(), site.cache.display());
    let said = complaint(&mut in_chroot(&site, &typed));
    assert!(said.contains("user namespace"), "{said}");
    assert_eq!(succeed(&mut in_chroot(&site, said.lines().last().unwrap())), "ran\n");

    let said = complaint(&mut in_chroot(&site, &format!("{program} mount {}", site.source.display())));
    assert!(said.contains("only root") && said.contains("foreread run"), "{said}");
}

fn mount_in_place(site: &Site) -> Command {
    let mut command = foreread();
    command.arg("mount").arg(&site.source).arg("--cache-dir").arg(&site.cache);
    command
}

#[test]
#[ignore = "needs root"]
fn the_whole_machine_reads_through_a_mount_in_place_until_it_is_unmounted() {
    for propagation in [MountPropagationFlags::PRIVATE, MountPropagationFlags::SHARED] {
        let mut site = Site::slow(Default::default());
        site.put("file", b"data");
        site.put("later", b"more");
        mount_change(&site.source, propagation).unwrap();
        site.mountpoint = site.source.clone();
        let mount = Mount::start(&site, mount_in_place(&site));
        assert_eq!(MEMBER.act(|| fs::read(site.source.join("file")).unwrap()), b"data");
        assert_eq!(mount.total("opens"), 1);
        assert!(complaint(&mut mount_in_place(&site)).contains("already"));

        restart_server(&site);
        assert_eq!(mount.read("later"), b"more");
        assert_eq!(mount.total("opens"), 1);

        mount.command("unmount", "");
        assert!(mount_table_names(&site.source) && !mount_table_names(&site.cache));
        assert_eq!(fs::read(site.source.join("file")).unwrap(), b"data");
        assert!(mount.wait().success());
    }
}

#[test]
#[ignore = "needs root"]
fn mounts_in_place_end_in_any_order_and_a_dead_one_is_replaced() {
    let (first, second) = (site_with_file(), site_with_file());
    for site in [&first, &second] {
        succeed(mount_in_place(site).arg("--daemon"));
    }
    succeed(foreread().arg("unmount").arg(&first.source));
    assert!(is_free(&first.cache));

    for pid in ["supervise", "serve"].map(|verb| process(&second, verb).unwrap()) {
        let _ = kill_process(pid, Signal::KILL);
    }
    eventually("the mount is dead", || is_free(&second.cache) && rustix::fs::statfs(&second.source).is_err());
    assert!(complaint(&mut run_script(&second, "true")).contains("has no server"));
    succeed(mount_in_place(&second).arg("--daemon"));
    assert_eq!(fs::read(second.source.join("train/file")).unwrap(), b"data\n");
    succeed(foreread().arg("unmount").arg(&second.source));
    assert!(!mount_table_names(&second.cache));
}
