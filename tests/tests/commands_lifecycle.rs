//! Mounting and unmounting: in the foreground, as a daemon, and around one command.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use foreread_tests::{
    Behaviour, KIB, Mount, PATIENCE, Site, binary, eventually, foreread, is_mounted, run, succeed,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

const NOBODY: u32 = 65534;

fn site_with_file() -> Site {
    let site = Site::remote();
    site.put("file", b"data");
    site
}

fn cache_is_free(site: &Site) -> bool {
    File::open(&site.cache).unwrap().try_lock().is_ok()
}

/// The script has the mount point as `$1`, and a scratch file as `$2`.
fn run_script(site: &Site, script: &str) -> Command {
    let mut command = foreread();
    command.arg("run").args([&site.source, &site.mountpoint]).arg("--cache-dir").arg(&site.cache);
    command.args(["--", "sh", "-c", script, "sh"]).arg(&site.mountpoint).arg(site.scratch("flag"));
    command
}

#[test]
fn a_daemon_is_ready_when_mount_returns_and_gone_when_unmount_does() {
    let mut site = site_with_file();
    site.mountpoint = site.scratch("not/yet/there");
    for _ in 0..3 {
        succeed(&mut site.mount_command(&["--daemon"]));
        assert_eq!(fs::read(site.mountpoint.join("file")).unwrap(), b"data");
        assert!(!cache_is_free(&site));
        succeed(foreread().arg("unmount").arg(&site.mountpoint));
        assert!(!is_mounted(&site.mountpoint) && cache_is_free(&site));
        assert!(fs::read_to_string(site.cache.join("foreread.log")).unwrap().contains("reads: 1 open,"));
    }
}

#[test]
fn a_mount_in_use_is_unmounted_only_lazily() {
    let site = site_with_file();
    let mount = site.mount(&[]);
    let file = File::open(mount.path("file")).unwrap();
    assert!(!run(foreread().arg("unmount").arg(&site.mountpoint)).status.success());
    assert!(is_mounted(&site.mountpoint));
    succeed(foreread().args(["unmount", "--lazy"]).arg(&site.mountpoint));
    assert!(!is_mounted(&site.mountpoint));
    assert_eq!(io::read_to_string(file).unwrap(), "data");
    assert!(mount.wait().success());
}

#[test]
fn a_dead_mount_is_cleared_by_the_next() {
    let site = site_with_file();
    // A daemon, because the harness would clear the dead mount itself.
    let die = || {
        succeed(&mut site.mount_command(&["--daemon"]));
        let holds_cache =
            |pid: &i32| fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|to| to == site.cache);
        let pids =
            || fs::read_dir("/proc").unwrap().flatten().filter_map(|e| e.file_name().to_str()?.parse().ok());
        eventually("the mount is dead", || {
            for pid in pids().filter(holds_cache) {
                let _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
            }
            cache_is_free(&site) && rustix::fs::statfs(&site.mountpoint).is_err()
        });
        assert!(is_mounted(&site.mountpoint));
    };
    die();
    let status = run(foreread().arg("status").arg(&site.mountpoint));
    assert!(String::from_utf8_lossy(&status.stderr).contains("has no server"));
    succeed(foreread().arg("unmount").arg(&site.mountpoint));
    assert!(!is_mounted(&site.mountpoint));

    die();
    let mount = site.mount(&[]);
    assert_eq!(mount.read("file"), b"data");
    mount.unmount();
}

#[test]
fn every_flag_has_a_default_and_the_default_cache_is_found_again() {
    let site = site_with_file();
    let start = || {
        let mut command = foreread();
        command
            .arg("mount")
            .args([&site.source, &site.mountpoint])
            .env("XDG_CACHE_HOME", site.scratch("xdg"));
        Mount::start(&site, command)
    };
    let mount = start();
    mount.command("warm", "file");
    assert!(mount.status()["cache_dir"].as_str().unwrap().starts_with(site.scratch("xdg").to_str().unwrap()));
    mount.unmount();
    let mount = start();
    assert_eq!(mount.read("file"), b"data");
    assert_eq!(mount.total("source_bytes_read"), 0);
}

#[test]
fn odd_and_long_directory_names_work_and_the_cache_is_private() {
    let mut site = site_with_file();
    site.mountpoint = site.scratch("m").join(OsStr::from_bytes(b"a b\n\xff\x1b[2J"));
    site.cache = site.scratch(&"long".repeat(40)).join(OsStr::from_bytes(b"c, d\\%41\xfe"));
    let mount = site.mount(&[]);
    assert!(mount.status()["mountpoint"].as_str().unwrap().ends_with(r"a b\n\xff\u{1b}[2J"));
    assert!(!mount.command("status", "file").contains('\x1b') && !mount.log().contains('\x1b'));
    let mode = |name: &str| fs::metadata(site.cache.join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(""), mode("control.sock")), (0o700, 0o600));
    assert!(fs::read_to_string(site.cache.join("CACHEDIR.TAG")).unwrap().starts_with("Signature: 8a477f59"));
}

#[test]
fn a_cache_emptied_by_hand_can_still_be_steered_and_mounted_again() {
    let site = site_with_file();
    let mount = site.mount(&[]);
    for name in ["CACHEDIR.TAG", "control.sock"] {
        fs::remove_file(site.cache.join(name)).unwrap();
    }
    mount.command("warm", "file");
    mount.unmount();
    assert_eq!(site.mount(&[]).read("file"), b"data");
}

#[test]
#[ignore = "needs root"]
fn a_user_mounts_steers_and_unmounts_through_fusermount() {
    let site = Site::local();
    site.put("file", b"data");
    let home = site.scratch("home");
    fs::create_dir(&home).unwrap();
    std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
    fs::copy(binary(), home.join("foreread")).unwrap();
    // FUSE 2 has its helper under the second name alone.
    for helper in ["fusermount3", "fusermount"] {
        // Some machines keep /dev/fuse for root, so the test has a node of its own, in its own namespace.
        let script = format!(
            "mkdir -p own && mount -t tmpfs none own && ln -s $(command -v fusermount3) own/{helper} &&
             mknod -m 666 own/fuse c 10 229 && mount --bind own/fuse /dev/fuse &&
             exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups sh -ec '
               foreread() {{ PATH=$PWD/own ./foreread \"$@\"; }}
               foreread mount ../backing mount --cache-dir cache --daemon
               trap \"fusermount3 -quz mount || true\" EXIT
               cat mount/file; foreread warm --check mount
               foreread unmount mount; ls mount
               foreread run ../backing mount --cache-dir cache -- /bin/true; ls mount'"
        );
        let output =
            succeed(Command::new("unshare").args(["--mount", "sh", "-c", &script]).current_dir(&home));
        assert_eq!(output, "datacached: 1 of 1 file (100%), 4 B\n");
    }
}

#[test]
fn systemd_hears_when_the_mount_is_ready() {
    let site = site_with_file();
    let systemd = UnixDatagram::bind(site.scratch("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = site.mount_command(&[]);
    command.env("NOTIFY_SOCKET", site.scratch("notify"));
    let _mount = Mount::start(&site, command);
    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
}

#[test]
fn run_gives_the_commands_output_and_status_and_a_summary() {
    let site = site_with_file();
    let output = run(&mut run_script(&site, "cat \"$1/file\"; exit 7"));
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"data"[..]));
    assert!(String::from_utf8_lossy(&output.stderr).contains("reads: 1 open,"));
    assert!(!is_mounted(&site.mountpoint) && cache_is_free(&site));

    assert_eq!(run(&mut run_script(&site, "kill -9 $$")).status.signal(), Some(9));
    let mut missing = foreread();
    missing.arg("run").args([&site.source, &site.mountpoint]).arg("--cache-dir").arg(&site.cache);
    assert_eq!(run(missing.arg("--").arg(site.scratch("none"))).status.code(), Some(127));
    assert!(!is_mounted(&site.mountpoint));
}

#[test]
fn run_keeps_the_mount_while_a_signalled_command_saves_its_work() {
    let site = site_with_file();
    let script = "trap 'sleep 0.3; echo saved > \"$1/checkpoint\"; exit 3' TERM; touch \"$2\"
                  for i in $(seq 600); do sleep 0.1; done";
    let mount = Mount::start(&site, run_script(&site, script));
    eventually("the command runs", || site.scratch("flag").exists());
    kill_process(Pid::from_raw(mount.supervisor_pid() as i32).unwrap(), Signal::TERM).unwrap();
    assert_eq!(mount.wait().code(), Some(3));
    assert_eq!(fs::read(site.behind("checkpoint")).unwrap(), b"saved\n");
}

#[test]
fn a_killed_run_leaves_nothing_mounted() {
    let site = site_with_file();
    assert_eq!(run(&mut run_script(&site, "kill -9 $PPID")).status.code(), None);
    eventually("the mount ends", || !is_mounted(&site.mountpoint) && cache_is_free(&site));
}

#[test]
fn closed_pipes_harm_nothing() {
    let site = site_with_file();
    let with_closed_pipes = |command: &mut Command| {
        let (_, closed) = io::pipe().unwrap();
        command.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap().code()
    };
    assert_eq!(with_closed_pipes(&mut run_script(&site, "cp \"$1/file\" \"$2\"")), Some(0));
    assert_eq!(fs::read(site.scratch("flag")).unwrap(), b"data");
    let _mount = site.mount(&[]);
    for words in [&["status"][..], &["status", "--json"], &["warm"]] {
        assert_eq!(with_closed_pipes(foreread().args(words).arg(&site.mountpoint)), Some(0), "{words:?}");
    }
    for words in [&["completions", "bash"][..], &["man"], &["--help"]] {
        assert_eq!(with_closed_pipes(foreread().args(words)), Some(0), "{words:?}");
        assert!(succeed(foreread().args(words)).contains("unpin"));
    }
}

#[test]
fn an_idle_mount_never_wakes() {
    let site = site_with_file();
    fs::create_dir(site.scratch("etc")).unwrap();
    let config = site.scratch("etc/foreread.toml");
    fs::write(&config, "metrics-addr = \"127.0.0.1:0\"").unwrap();
    let mount = site.mount(&["--config", config.to_str().unwrap()]);
    mount.read("file");
    let switches = || {
        let tasks = [mount.supervisor_pid(), mount.server_pid()].map(|pid| format!("/proc/{pid}/task"));
        let tasks = tasks.iter().flat_map(|tasks| fs::read_dir(tasks).unwrap().flatten());
        let statuses = tasks.flat_map(|task| fs::read_to_string(task.path().join("status")));
        let is_kept = |line: &&str| line.starts_with("Name:") || line.contains("ctxt_switches");
        let threads = statuses.map(|status| status.lines().filter(is_kept).collect::<String>());
        threads.partition::<Vec<_>, _>(|thread| thread.contains("watcher"))
    };
    eventually("no thread wakes for 12 seconds", || {
        let mount_table = fs::File::open("/proc/self/mountinfo").unwrap();
        let (before, mut has_mounts_changed) = (switches(), false);
        (0..12).all(|_| {
            sleep(Duration::from_secs(1));
            let (watcher, others) = switches();
            // Any mount on the machine wakes the thread that looks out for a new mount of the source.
            let mut changes = [PollFd::new(&mount_table, PollFlags::PRI)];
            has_mounts_changed |= poll(&mut changes, Some(&Timespec::default())).unwrap() > 0;
            others == before.1 && (watcher == before.0 || has_mounts_changed)
        })
    });
}

#[test]
fn doctor_mounts_measures_and_leaves_nothing_behind() {
    let site = Site::slow(Behaviour { round_trip: Duration::from_millis(20), ..Behaviour::default() });
    site.dataset("train", 140, KIB);
    fs::create_dir(site.scratch("tmp")).unwrap();
    let doctor = |source| {
        let mut command = foreread();
        command.arg("doctor").arg(source).arg("--cache-dir").arg(site.scratch("tmp/cache"));
        run(command.env("TMPDIR", site.scratch("tmp")))
    };
    let output = doctor(&site.source);
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{report}");
    for text in ["ok    FUSE", "passthrough", "pids", "cache disk", " ms for each file", "readers at once"] {
        assert!(report.contains(text), "no {text} in {report}");
    }
    assert_eq!(fs::read_dir(site.scratch("tmp")).unwrap().count(), 0);

    let output = doctor(&site.scratch("none"));
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("FAIL  source"));
}
